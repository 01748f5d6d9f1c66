for (const table of document.querySelectorAll("table.sortable")) {
  const headers = [...table.tHead.rows[0].cells];
  headers.forEach((header, column) => {
    header.querySelector("button")?.addEventListener("click", () => {
      const numeric = "numeric" in header.dataset;
      const now = header.getAttribute("aria-sort");
      const descending = now ? now === "ascending" : header.dataset.numeric === "descending";
      const keyed = [...table.tBodies].map((body) => [body.rows[0].cells[column].dataset.key, body]);
      const compare = numeric ? (a, b) => a - b : new Intl.Collator(undefined, { numeric: true }).compare;
      // What was not measured comes last, in either order.
      keyed.sort(([a], [b]) => (a === "") - (b === "") || (descending ? compare(b, a) : compare(a, b)));
      table.append(...keyed.map(([, body]) => body));
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    });
  });
}

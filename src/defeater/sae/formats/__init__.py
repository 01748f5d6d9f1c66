"""One reader for each library's files. `defeater.sae.loading` tells them apart."""

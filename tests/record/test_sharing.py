"""Bundles, and timestamps from an authority that runs on loopback."""

import getpass
import hashlib
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from studies import cli, snapshot, write

import defeater

TERM = "karuṇā"


@pytest.fixture
def private_study(tmp_path, weights):
    """Its weights and one item file lie outside its folder, and a comment names its author and its private term."""
    folder = write(tmp_path / "private", weights, items={"test": str(tmp_path / "test.txt")}, rule={"name": "classic"})
    shutil.move(folder / "test.txt", tmp_path)
    (folder / "private.toml").write_text(f'term = "{TERM}"\n')
    with (folder / "study.toml").open("a") as file:
        file.write(f"# {getpass.getuser()} thinks this is {TERM}\n")
    defeater.freeze(folder)
    defeater.run(folder)
    return folder


def test_a_bundle_gives_nothing_private_away_and_still_verifies(private_study, tmp_path, weights):
    assert cli("bundle", private_study, tmp_path / "out").code == 0
    private = (private_study / "private.toml").read_bytes()
    shutil.rmtree(private_study)
    (tmp_path / "test.txt").unlink()

    everything = b"".join(snapshot(tmp_path / "out").values())
    guessable = hashlib.sha256(private).hexdigest(), hashlib.sha256(TERM.encode()).hexdigest()
    for secret in TERM, str(tmp_path), str(weights), f"{getpass.getuser()} thinks", *guessable:
        assert secret.encode() not in everything
    ran = cli("verify", tmp_path / "out", "--json")
    assert (ran.code, ran.json["outcome"]) == (0, "PASS") and "private.toml" in ran.json["not_checked"][0]


def test_the_lock_commits_to_the_private_file(private_study):
    (private_study / "private.toml").write_text('term = "mettā"\n')

    assert "private.toml has changed" in cli("verify", private_study).err


def test_an_amendment_cannot_publish_the_private_term(private_study):
    (private_study / "calibration.txt").write_text("The dog saw the\nThe cat saw the\n")

    assert "will be public" in cli("freeze", private_study, "--amend", f"closer to {TERM.title()}").err


def test_every_file_of_a_bundle_is_needed(finished, tmp_path):
    defeater.bundle(finished, out := tmp_path / "out")
    for name, content in snapshot(out).items():
        (out / name).unlink()
        assert cli("verify", out).code == 3, name
        (out / name).write_bytes(content)


def test_a_bundle_overwrites_nothing_and_follows_no_link(finished, tmp_path):
    shutil.move(finished / "test.txt", tmp_path / "elsewhere.txt")
    (finished / "test.txt").symlink_to(tmp_path / "elsewhere.txt")

    assert cli("bundle", finished, tmp_path).code == 2
    assert "items.test" in defeater.bundle(finished, tmp_path / "out")


CONFIG = """[tsa]
default_tsa = loopback
[loopback]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
"""


def certify(folder):
    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)

    folder.mkdir()
    (folder / "tsa.cnf").write_text(CONFIG)
    (folder / "serial").write_text("01")
    new = "req -x509 -newkey rsa:2048 -nodes -days 2"
    openssl(f"{new} -keyout root.key -out root.pem -subj /CN=root")
    extensions = "-addext extendedKeyUsage=critical,timeStamping -addext basicConstraints=CA:FALSE"
    openssl(f"{new} -keyout tsa.key -out tsa.pem -subj /CN=tsa -CA root.pem -CAkey root.key {extensions}")
    return openssl


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    pytest.importorskip("rfc3161_client")
    folder = tmp_path_factory.mktemp("authority") / "keys"
    openssl = certify(folder)

    class Authority(BaseHTTPRequestHandler):
        def do_POST(self):
            (folder / "query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/replay":
                openssl("ts -reply -config tsa.cnf -queryfile query -out reply")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>" if self.path == "/page" else (folder / "reply").read_bytes())

    with HTTPServer(("127.0.0.1", 0), Authority) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", folder / "root.pem"
        server.shutdown()


def test_stamps_before_and_after_the_run_prove_their_order(tmp_path, weights, authority):
    url, roots = authority
    folder = write(tmp_path / "study", weights, rule={"name": "classic"})
    defeater.freeze(folder)
    assert defeater.stamp(folder, url) == ["study.lock"]
    defeater.run(folder)
    assert defeater.stamp(folder, url) == ["receipt.json"]
    defeater.bundle(folder, out := tmp_path / "out")

    trusting, doubting = defeater.verify(out, roots=roots), defeater.verify(out)

    assert sum("attests" in line for line in trusting.checked) == 2 and "only after" in trusting.checked[-1]
    assert not any("attests" in line for line in doubting.checked) and "--roots" in "".join(doubting.not_checked)
    independent = [
        "openssl",
        "ts",
        "-verify",
        "-data",
        "study.lock",
        "-in",
        "record/1/study.lock.tsr",
        "-CAfile",
        roots,
    ]
    assert subprocess.run(independent, cwd=out, capture_output=True).returncode == 0


def test_a_late_stamp_proves_no_order_and_a_strange_authority_nothing(finished, tmp_path, authority):
    url, roots = authority
    defeater.stamp(finished, url)
    certify(tmp_path / "other")

    assert "stamped only after" in "".join(defeater.verify(finished, roots=roots).not_checked)
    assert cli("verify", finished, "--roots", tmp_path / "other" / "root.pem").code == 3


@pytest.mark.parametrize("path", ["/page", "/replay"])
def test_a_wrong_reply_is_not_recorded(finished, authority, path):
    before = snapshot(finished)

    assert cli("stamp", finished, "--authority", authority[0] + path).code == 2
    assert snapshot(finished) == before

"""RFC 3161 timestamps: an outside authority's word that a file existed by a certain time."""

from datetime import datetime
from pathlib import Path
from types import ModuleType

from defeater.errors import ChangedError, InputError, blaming, missing_extra
from defeater.record.journal import RESTORE
from defeater.record.lock import LOCK
from defeater.record.record import RECEIPT, Record
from defeater.study.base import HELD_OUT

_MAX_REPLY_BYTES = 2**20


def request_stamp(content: bytes, authority: str) -> bytes:
    """The authority's reply. It is sent the content's hash and nothing else."""
    from urllib.request import Request, urlopen

    client, fix = _client(), "Give the URL of an RFC 3161 timestamp authority that you can reach."
    if not authority.startswith(("http://", "https://")):
        raise InputError(f"{authority!r} is not an HTTP address", fix, field="--authority")
    query = client.TimestampRequestBuilder().data(content).hash_algorithm(client.HashAlgorithm.SHA256).build()
    try:
        request = Request(authority, query.as_bytes(), {"Content-Type": "application/timestamp-query"})
        with urlopen(request, timeout=30) as answer:
            reply: bytes = answer.read(_MAX_REPLY_BYTES)
        response = client.decode_timestamp_response(reply)
        if response.status != 0:
            raise ValueError(f"refused with status {response.status}")
        if (response.tst_info.nonce, response.tst_info.message_imprint.message) != (
            query.nonce,
            query.message_imprint.message,
        ):
            raise ValueError("it answered another request")
    except (OSError, ValueError) as error:
        raise InputError(f"no timestamp came back ({error})", fix, authority, "--authority") from error
    return reply


def attested_time(reply: bytes, content: bytes, roots: Path) -> datetime:
    """When the content existed, on the word of an authority that chains to one of the verifier's own `roots`."""
    client = _client()
    from cryptography.x509 import load_pem_x509_certificates

    try:
        verifier = client.VerifierBuilder(roots=load_pem_x509_certificates(roots.read_bytes())).build()
    except ValueError:
        raise InputError("it holds no PEM certificate", "Get the authority's root from the authority.", roots) from None
    try:
        response = client.decode_timestamp_response(reply)
        verifier.verify_message(response, content)
    except (client.VerificationError, ValueError) as error:
        cause = f"it is not a timestamp of that file by an authority in {roots.name} ({error})"
        raise ChangedError(cause, f"Check that these are the right roots. If they are: {RESTORE}") from error
    when: datetime = response.tst_info.gen_time
    return when


def _client() -> ModuleType:
    try:
        import rfc3161_client
    except ImportError:
        raise missing_extra("timestamp", "a timestamp") from None
    return rfc3161_client


def check_stamps(record: Record, roots: Path | None) -> tuple[list[str], list[str]]:
    """What the timestamps prove, and what they leave unproved."""
    stamped = [name for name in (LOCK, RECEIPT) if record.has(token_name(name))]
    proved = [_attestation(record, name, roots) for name in stamped] if roots else []
    events, order = [entry.name for entry in record.entries], "That the lock was written before the results"
    if LOCK not in stamped:
        return proved, [f"{order}: it has no outside timestamp."]
    if not roots:
        return proved, [f"{order}: it has a timestamp, so give the authority's root certificate with --roots."]
    if HELD_OUT in events[: events.index(token_name(LOCK))]:
        return proved, [f"{order}: it was stamped only after the held-out items were opened."]
    return [*proved, "The journal opens the held-out items only after that timestamp of the lock."], []


def token_name(name: str) -> str:
    return f"{name}.tsr"


def _attestation(record: Record, name: str, roots: Path) -> str:
    token = record.own(token_name(name))
    with blaming(record.folder / token):
        when = attested_time(record.content(token), record.content(name), roots)
    return f"An authority that you trust attests that {name} existed by {when:%Y-%m-%d %H:%M:%S} UTC."

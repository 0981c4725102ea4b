"""Reads a stored transcript, of any released format."""

from typing import Any

import msgspec

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.outcomes import TRANSCRIPT_FORMAT, Transcript
from hpc_session.storage import records


def load(record: records.Record, name: str) -> Transcript:
    path = records.folder((records.reload(record) or record).name) / name
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if (version := msgspec.convert(fields.get("format", 1), int)) > TRANSCRIPT_FORMAT:
            raise HpcSessionError(f"{path} was made by a newer hpc_session. Upgrade to read it.", "other_version")
        return msgspec.convert(_from_format_1(fields) if version == 1 else fields, Transcript)
    except FileNotFoundError:
        return Transcript()
    except (OSError, msgspec.DecodeError, TypeError, AttributeError) as error:
        raise HpcSessionError(f"Cannot read {path} ({error}). `%hpc_ddp logs` has the ranks' text.", "file") from None


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its remarks were plain texts, and its summary had another key."""
    if outcome := fields.get("outcome"):
        outcome["remarks"] = [{"kind": "unknown", "text": text} for text in outcome.get("remarks", [])]
        outcome["summary"] = outcome.pop("glance", None)
    return fields | {"format": TRANSCRIPT_FORMAT}

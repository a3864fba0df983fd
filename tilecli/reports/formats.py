"""Records as report files."""

import dataclasses
import json
from typing import Any

from tilecli.records import Outcome


def document(outcome: Outcome, *, many_records: bool) -> Any:
    if outcome.document is not None:
        return outcome.document
    records = [dataclasses.asdict(record) for record in outcome.records]
    return {"jobs": records} if many_records else records[0]


def as_json(outcome: Outcome, *, many_records: bool) -> str:
    return json.dumps(document(outcome, many_records=many_records), indent=2, allow_nan=False) + "\n"

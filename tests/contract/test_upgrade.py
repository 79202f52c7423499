"""`released.json` has a contract's text, with what both releases stored for it."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import insert

from app.contract.live import contract_of, live_version
from app.contract.models import ContractReport, ContractVersion
from app.contract.parsing import parse_contract
from app.contract.versions import standing
from app.infra import schema
from app.infra.db import Database

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.both_stacks
def test_a_report_that_a_release_stored_still_names_its_contract(request, scaled_out, tmp_path):
    url = f"sqlite:///{tmp_path}/old.db"
    if scaled_out:
        url = request.getfixturevalue("servers").postgres.new_database()
    version = {"version": 1, "author": "a", "reason": "", "applied_at": 0.0, "forced": False}
    version |= {name: RELEASED[name] for name in ("text", "document")}
    digests = {name: RELEASED[name] for name in ("digest", "rules_digest")}
    with closing(Database(url)) as db:
        with db.engine.begin() as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(schema._SCRIPTS))
            command.upgrade(config, "0006")
            connection.execute(insert(ContractVersion).values(version))
            connection.execute(insert(ContractReport).values(content={"passed": True}, **digests))
        schema.migrate(db)
        with db.read() as session:
            contract = contract_of(live_version(session))
            assert contract == parse_contract(RELEASED["text"])
            assert contract.declaration("a").engine is None
            assert standing(session, contract)[0] == "passed"
            resized = parse_contract(RELEASED["text"].replace("seqs: 8", "seqs: 9"))
            assert standing(session, resized)[0] == "stale"

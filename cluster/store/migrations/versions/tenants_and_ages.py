"""Adds each object's tenant, and what --retention needs. Existing objects get the unnamed key, and age from now."""

import json

import sqlalchemy as sa
from alembic import op

revision, down_revision = "3", "2"
TABLE = "latentserve_objects"
objects = sa.table(TABLE, *map(sa.column, ["number", "kind", "body", "written", "follows"]))


def upgrade() -> None:
    op.add_column(TABLE, sa.Column("tenant", sa.String, nullable=False, server_default=""))
    op.add_column(TABLE, sa.Column("written", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column(TABLE, sa.Column("follows", sa.String, nullable=False, server_default=""))
    op.execute(objects.update().values(written=sa.cast(sa.extract("epoch", sa.func.now()), sa.BigInteger)))
    link_responses(op.get_bind())
    op.create_index("latentserve_by_age", TABLE, ["parent", "written"])
    op.create_index("latentserve_by_followed", TABLE, ["follows"])


def link_responses(connection: sa.Connection) -> None:
    row = objects.c
    responses = batch = sa.select(row.number, row.body).where(row.kind == "response").order_by(row.number).limit(256)
    while found := connection.execute(batch).all():
        for number, body in found:
            response = json.loads(body)
            if followed := response.get("previous_response_id") or (response.get("conversation") or {}).get("id"):
                connection.execute(objects.update().where(row.number == number).values(follows=followed))
        batch = responses.where(row.number > found[-1].number)

"""The bytes of files, and when an object expires."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "4", "3"


def upgrade() -> None:
    op.add_column("latentserve_objects", sa.Column("expires", sa.BigInteger))
    op.create_index("latentserve_by_expiry", "latentserve_objects", ["expires"])
    op.create_table(
        "latentserve_contents",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )

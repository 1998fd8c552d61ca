"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    op.create_table(
        "latentserve_objects",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(sa.Column(name, sa.String, nullable=False) for name in ("id", "kind", "parent", "run")),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("latentserve_by_id", "latentserve_objects", ["id", "parent"], unique=True)
    op.create_index("latentserve_by_parent", "latentserve_objects", ["parent", "kind", "number"])
    op.create_index("latentserve_by_run", "latentserve_objects", ["parent", "run", "kind", "number"])
    op.create_table(
        "latentserve_leases",
        sa.Column("scope", sa.String, primary_key=True),
        *(sa.Column(name, sa.String, nullable=False) for name in ("kind", "id", "owner")),
        sa.Column("deadline", sa.BigInteger, nullable=False),
        sa.Column("cancelled", sa.Boolean, nullable=False),
    )

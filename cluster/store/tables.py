"""The current schema. A change needs a migration, in `migrations/versions`."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, MetaData, String, Table, Text

schema = MetaData()

# Every stored object, as the JSON that clients get. It is all ASCII, because PostgreSQL's text cannot hold NUL.
objects = Table(
    "latentserve_objects",
    schema,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),  # In order of creation.
    Column("id", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("parent", String, nullable=False),  # A thread, conversation or response; empty at the top level.
    Column("run", String, nullable=False),  # What a listing filters by: the run that made it, or its purpose.
    Column("body", Text, nullable=False),
    Column("tenant", String, nullable=False, server_default=""),  # The name of the key that made it, if it had one.
    Column("written", BigInteger, nullable=False, server_default="0"),  # The last write, by the database's clock.
    Column("follows", String, nullable=False, server_default=""),  # A top-level object that this one depends on.
    Column("expires", BigInteger),  # From then on it is absent, and `expiry.py` frees its contents.
    Index("latentserve_by_age", "parent", "written"),
    Index("latentserve_by_expiry", "expires"),
    Index("latentserve_by_followed", "follows"),
    Index("latentserve_by_id", "id", "parent", unique=True),
    Index("latentserve_by_parent", "parent", "kind", "number"),
    Index("latentserve_by_run", "parent", "run", "kind", "number"),
)

# Each row is the lease of a run, a response or a batch that has not ended.
leases = Table(
    "latentserve_leases",
    schema,
    Column("scope", String, primary_key=True),  # What the lease locks: a thread, a conversation, or its own ID.
    Column("kind", String, nullable=False),
    Column("id", String, nullable=False),
    Column("owner", String, nullable=False),  # Empty while a run waits for tool outputs.
    Column("deadline", BigInteger, nullable=False),  # By the database's clock, since nodes' clocks may differ.
    Column("cancelled", Boolean, nullable=False),
    Column("takeovers", Integer, nullable=False, server_default="0"),
)


def journal(name: str) -> Table:
    return Table(
        name,
        schema,
        Column("id", String, primary_key=True),  # The ID of a run or a response.
        Column("number", Integer, primary_key=True),
        Column("body", Text, nullable=False),
    )


# Checkpoints are what a successor needs to resume. They last as long as their lease.
checkpoints = journal("latentserve_checkpoints")

# A background response's events, as they are sent, by sequence number. They last as long as the response.
events = journal("latentserve_events")

# A file's bytes are its pieces, in order.
contents = Table(
    "latentserve_contents",
    schema,
    Column("id", String, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

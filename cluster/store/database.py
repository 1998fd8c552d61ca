"""Opening the database, and running transactions off the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from latentserve.cluster.errors import ApiError
from latentserve.cluster.settings import Settings
from latentserve.cluster.store.health import UNAVAILABLE, Health
from latentserve.cluster.store.records import Records
from latentserve.cluster.store.sqlite_file import SqliteFile

THREADS = 8  # The store has its own threads, so that a database that hangs blocks nothing else.
TRANSACTION_SECONDS = 30
OUTAGE_SECONDS = 20.0  # How long work that has begun waits for the store, with its client still connected.
FIRST_RETRY_SECONDS = 0.05
LONGEST_RETRY_SECONDS = 1.0
# PostgreSQL itself must end the transactions of a replica that is frozen, whose locks would block its successor.
SERVER_TIMEOUTS = {
    "idle_in_transaction_session_timeout": "10s",
    "tcp_user_timeout": "10s",  # For a replica that stops reading in the middle of a result.
    "lock_timeout": "8s",  # This is shorter, or a frozen replica's transactions would each inherit the lock in turn.
    "statement_timeout": f"{TRANSACTION_SECONDS}s",
}
MIGRATION_LOCK = "SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock(7361)"
VERSIONS = {"version_table": "latentserve_version"}
REPLACED = "its file was deleted or replaced"
PRAGMAS = "PRAGMA synchronous=FULL; PRAGMA secure_delete=ON"  # The defaults differ between builds of SQLite.
T = TypeVar("T")


class Store:
    def __init__(self, settings: Settings) -> None:
        """Nothing is opened yet: a replica must be able to start, and generate, while its database is away."""
        self.file = None if settings.database_url else SqliteFile(settings.data_folder)
        self.engine = create_engine(settings)
        self.health = Health(self.engine.url.password)
        self.threads = ThreadPoolExecutor(THREADS, "store")
        self.opening = threading.Lock()
        self.opened = False
        self.discarded: set[str] = set()  # Interrupted uploads, until `purge` has made them expire.

    def of(self, tenant: str) -> "TenantStore":
        return TenantStore(self, tenant)

    async def read(self, work: Callable[[Records], T], tenant: str = "") -> T:
        return await self._in_thread(self.transact, work, False, tenant)

    async def write(self, work: Callable[[Records], T], tenant: str = "") -> T:
        """Returns once the change is on disk."""
        return await self._in_thread(self.transact, work, True, tenant)

    async def recover(self) -> None:
        if self.health.fault:
            await self._in_thread(self.probe)

    async def finish_erasing(self) -> None:
        if self.file and self.opened:
            await asyncio.wrap_future(self.threads.submit(self.file.erasure.catch_up))

    def probe(self) -> None:
        """Tests with a write whether the store is back, since a read-only or full store still answers reads."""
        with self._noting_faults():
            self._open(afresh=True)
            self._migrate()  # It may be another database now.
            self._commit(lambda records: records.leases.touch(), writing=True, tenant="")
        self.health.recover()

    def transact(self, work: Callable[[Records], T], writing: bool = True, tenant: str = "") -> T:
        with self._noting_faults():
            self._open(afresh=bool(self.health.fault))
            try:
                return self._commit(work, writing, tenant)
            except sa.exc.DBAPIError as error:
                if not getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_READONLY"):
                    raise
            self._open(afresh=True)  # A connection that was opened while the file was read-only stays so.
            return self._commit(work, writing, tenant)

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, OSError) as error:
            cause = getattr(error, "orig", error)  # The driver's own error does not quote the statement.
            raise self.health.fail(str(cause)) from error

    async def _in_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        try:
            async with asyncio.timeout(TRANSACTION_SECONDS):
                return await asyncio.wrap_future(self.threads.submit(call, *arguments))
        except TimeoutError:
            raise self.health.fail(f"it has not answered for {TRANSACTION_SECONDS} s") from None

    def _commit(self, work: Callable[[Records], T], writing: bool, tenant: str) -> T:
        opened = self.file and self.file.opened
        with self.engine.begin() as connection:
            if self.file and writing:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            records = Records(connection, writing, tenant)
            result = work(records)
        if self.file and writing:
            if self.file.identity != opened:
                raise self.health.fail(REPLACED)
            if records.has_erased:
                self.file.erasure.after_deletion()
        return result

    def _open(self, afresh: bool) -> None:
        with self.opening:
            if self.file and self.file.replaced:
                self.health.fail(REPLACED)
                self.file.opened = None
                self.opened = False
            if afresh or not self.opened:
                self.engine.dispose()
                if self.file:
                    self.file.unlock_companions()
            if not self.opened:
                self._prepare()
                self.opened = True

    def _prepare(self) -> None:
        if not self.file:
            self._migrate()
            return
        self.file.make_private()
        self._migrate()
        with self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # Readers then wait for no writer.
        self.file.opened = self.file.identity

    def _migrate(self) -> None:
        """Upgrades the schema in one transaction, one replica at a time."""
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        scripts = ScriptDirectory.from_config(config)
        with self.engine.connect() as connection:
            if versions(connection) == set(scripts.get_heads()):
                return  # Nothing is written, so a read-only store can still be read.
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.file else MIGRATION_LOCK)
            if newer := versions(connection) - {script.revision for script in scripts.walk_revisions()}:
                raise self.health.fail(f"a newer latentserve wrote it (schema {newer.pop()!r}), so upgrade this one")
            config.attributes.update(VERSIONS, connection=connection)
            command.upgrade(config, "head")


@dataclass(frozen=True, slots=True)
class TenantStore:
    """The store as one API key sees it. Routes get no other access."""

    store: Store
    tenant: str
    waits_out_outages: bool = False

    @property
    def patient(self) -> "TenantStore":
        """This store, with retries through outages. A transaction may rerun, so it must not consume its inputs."""
        return TenantStore(self.store, self.tenant, waits_out_outages=True)

    async def read(self, work: Callable[[Records], T]) -> T:
        return await self._run(lambda: self.store.read(work, self.tenant))

    async def write(self, work: Callable[[Records], T]) -> T:
        return await self._run(lambda: self.store.write(work, self.tenant))

    def _run(self, transaction: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return through_outage(transaction) if self.waits_out_outages else transaction()


async def through_outage(transaction: Callable[[], Awaitable[T]]) -> T:
    deadline = time.monotonic() + OUTAGE_SECONDS
    pause = FIRST_RETRY_SECONDS
    while True:
        try:
            return await transaction()
        except ApiError as error:
            # An earlier try was committed after all, and only its acknowledgement was lost.
            is_duplicate = isinstance(error.__cause__, sa.exc.IntegrityError)
            if error.code != UNAVAILABLE or is_duplicate or time.monotonic() >= deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)


def versions(connection: sa.Connection) -> set[str]:
    return set(MigrationContext.configure(connection, opts=VERSIONS).get_current_heads())


def create_engine(settings: Settings) -> sa.Engine:
    shared: dict[str, Any] = {"pool_size": THREADS, "hide_parameters": True}
    if settings.database_url:
        url = sa.make_url(settings.database_url.get_secret_value()).set(drivername="postgresql+psycopg")
        deadlines = {"connect_timeout": "5", "tcp_user_timeout": "10000"} | dict(url.query)
        engine = sa.create_engine(url.set(query=deadlines), pool_pre_ping=True, **shared)
        # Otherwise psycopg sends many rows as a pipeline, and no timeout covers a client that stops inside one.
        engine.dialect.use_insertmanyvalues_wo_returning = True
        sa.event.listen(engine, "connect", set_server_timeouts)
        return engine
    # With no isolation level, the driver begins no transaction of its own.
    url = sa.URL.create("sqlite", database=str(SqliteFile(settings.data_folder).path))
    engine = sa.create_engine(url, connect_args={"timeout": TRANSACTION_SECONDS / 2, "isolation_level": None}, **shared)
    sa.event.listen(engine, "connect", lambda connection, _: connection.executescript(PRAGMAS))
    return engine


def set_server_timeouts(connection: Any, _: object) -> None:
    """Sets the timeouts by query, since poolers refuse startup options. Those in the URL's `options` are kept."""
    connection.execute(
        "SELECT set_config(name, wanted, false)"
        " FROM unnest(%s::text[], %s::text[]) AS timeouts (name, wanted) JOIN pg_settings USING (name)"
        " WHERE source <> 'client'",
        [list(SERVER_TIMEOUTS), list(SERVER_TIMEOUTS.values())],
    )
    connection.commit()

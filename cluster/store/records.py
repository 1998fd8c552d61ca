"""What one transaction can do. A writer locks each top-level object that it reads, and so all that is under it."""

import functools
import json
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
import sqlalchemy as sa
from pydantic import BaseModel, Field

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import ANY_CASE, Json
from latentserve.cluster.store.contents import Contents
from latentserve.cluster.store.journal import Journal
from latentserve.cluster.store.leases import NOW, Leases
from latentserve.cluster.store.tables import checkpoints, events, objects

ID = re.compile(r"[\w-]{1,64}", re.ASCII)
GONE = "deleted"  # The kind of a tombstone, which lets a client delete objects while it pages through them.
ROWS_AT_ONCE = 512
row = objects.c
UNEXPIRED = sa.or_(row.expires.is_(None), row.expires > NOW)


class Paging(BaseModel):
    limit: int = Field(20, ge=1, le=100)
    order: Annotated[Literal["asc", "desc"], ANY_CASE] = "desc"
    after: str = ""
    before: str = ""
    run_id: str = ""


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def new_object(prefix: str, name: str) -> Json:
    return {"id": new_id(prefix), "object": name, "created_at": int(time.time())}


def public_fields(body: Json) -> Json:
    """Returns the object without the server's private fields, which begin with an underscore."""
    return {name: value for name, value in body.items() if not name.startswith("_")}


def listing(bodies: list[Json], more: bool = False) -> Json:
    return {
        "object": "list",
        "data": [public_fields(body) for body in bodies],
        "first_id": bodies[0]["id"] if bodies else None,
        "last_id": bodies[-1]["id"] if bodies else None,
        "has_more": more,
    }


class Records:
    """One tenant's objects within a transaction. Another tenant's objects look as if they did not exist."""

    def __init__(self, connection: sa.Connection, writing: bool, tenant: str) -> None:
        self.execute = connection.execute
        self.writing = writing
        self.tenant = tenant
        self.own = row.tenant == tenant
        self.leases = Leases(connection)
        self.checkpoints = Journal(connection, checkpoints)
        self.events = Journal(connection, events)
        self.contents = Contents(connection)
        self.has_deleted = False

    @property
    def has_erased(self) -> bool:
        """Whether the transaction has removed text that must not linger in the database's files."""
        return self.has_deleted or self.events.has_erased

    def add(self, kind: str, bodies: Iterable[Json], parent: str = "", follows: str = "") -> None:
        """Inserts objects. --retention keeps the object that `follows` names for as long as they exist."""
        rows = [{"id": body["id"], "run": label_of(kind, body), "body": json.dumps(body)} for body in bodies]
        if rows:
            shared = {"kind": kind, "parent": parent, "tenant": self.tenant, "follows": follows, "written": NOW}
            self.execute(objects.insert().values(shared), rows)

    def get(self, kind: str, name: str, parent: str | None = "") -> Json:
        """Returns an object, or raises a 404. If `parent` is None, the object may have any parent."""
        query = sa.select(row.body).where(row.id == checked(name), row.kind == kind, self.own, UNEXPIRED).limit(1)
        if parent is not None:
            query = query.where(row.parent == checked(parent))
        if self.writing and parent == "":
            query = query.with_for_update()
        body = self.execute(query).scalar()
        if body is None:
            raise not_found(kind, name)
        return dict(json.loads(body))

    def lock(self, name: str) -> None:
        self.execute(sa.select(row.number).where(row.id == name, row.parent == "").with_for_update())

    def patch(self, kind: str, name: str, parent: str = "", /, **changes: Any) -> Json:
        body = self.get(kind, name, parent) | changes
        self._update(name, parent, body=json.dumps(body))
        return body

    def delete(self, kind: str, name: str, parent: str = "") -> None:
        """Deletes an object, its children and its lease."""
        self.get(kind, name, parent)
        self._update(name, parent, kind=GONE, body="", follows="")
        self.execute(objects.delete().where(row.parent == name))
        self.leases.release(name)
        self.has_deleted = True

    def expire_at(self, name: str, moment: int | None) -> None:
        """Sets the expiry. This and the next three need a top-level object that the transaction has added or read."""
        self._update(name, "", expires=moment)

    def expire_in(self, name: str, seconds: int) -> None:
        self._update(name, "", expires=NOW + seconds)

    def change_kind(self, name: str, kind: str) -> None:
        self._update(name, "", kind=kind)

    def stop_following(self, name: str) -> None:
        self._update(name, "", follows="")

    def page(self, kind: str, parent: str, paging: Paging, containing: Iterable[str] = ()) -> Json:
        """Returns one page of the objects whose JSON contains every text in `containing`."""
        query = self._under(kind, parent, paging.run_id).where(*map(row.body.contains, containing))
        ascending = paging.order == "asc"
        if paging.after:
            cursor = self._cursor(kind, paging.after, parent, "after")
            query = query.where(row.number > cursor if ascending else row.number < cursor)
        if paging.before:
            cursor = self._cursor(kind, paging.before, parent, "before")
            query = query.where(row.number < cursor if ascending else row.number > cursor)
        backwards = bool(paging.before and not paging.after)  # The page is then the one next to the cursor.
        order = row.number if ascending != backwards else row.number.desc()
        found = self.execute(query.order_by(order).limit(paging.limit + 1)).all()
        bodies = [json.loads(each.body) for each in found[: paging.limit]]
        if backwards:
            bodies.reverse()
        return listing(bodies, more=len(found) > paging.limit)

    def newest_first(self, kind: str, parent: str, run: str = "", containing: str = "") -> Iterator[Json]:
        """Yields objects newest first, and reads them lazily. `_number` orders objects of different kinds."""
        query = self._under(kind, parent, run).order_by(row.number.desc()).limit(ROWS_AT_ONCE)
        query = batch = query.where(row.body.contains(containing)) if containing else query
        while found := self.execute(batch).all():
            for (number, _), body in zip(found, parse_all(text for _, text in found), strict=True):
                body["_number"] = number
                yield body
            if len(found) < ROWS_AT_ONCE:
                return
            batch = query.where(row.number < found[-1].number)

    def last_number(self, kind: str, parent: str) -> int:
        """Returns the number of the newest child of this kind, or 0."""
        return self.execute(self._under(kind, parent, "").order_by(row.number.desc()).limit(1)).scalar() or 0

    def children(self, kind: str, parent: str, up_to: int | None = None) -> tuple[list[Json], int]:
        """Returns the children of this kind, oldest first, and the last one's number."""
        query = self._under(kind, parent, "").order_by(row.number)
        found = self.execute(query if up_to is None else query.where(row.number <= up_to)).all()
        return parse_all(body for _, body in found), found[-1].number if found else 0

    def chain(self, kind: str, name: str) -> tuple[Json, Json, list[Json]]:
        """Returns an object, the first object of its `follows` chain, and the whole chain's children, oldest first."""
        found = self.execute(chain_query(), {"kind": kind, "name": checked(name), "tenant": self.tenant}).all()
        if not found:
            raise not_found(kind, name)
        ends = [json.loads(body) for parent, body, _, _ in found if not parent]
        return ends[-1], ends[0], parse_all(body for parent, body, _, _ in found if parent)

    def tenant_of(self, name: str) -> str:
        """Returns the tenant of a top-level object, even if it is another tenant."""
        return self.execute(sa.select(row.tenant).where(row.id == name, row.parent == "")).scalar() or ""

    def _update(self, name: str, parent: str, **values: object) -> None:
        self.execute(objects.update().where(row.id == name, row.parent == parent).values(**values, written=NOW))

    def _cursor(self, kind: str, name: str, parent: str, param: str) -> int:
        query = sa.select(row.number).where(row.id == checked(name), row.parent == parent, self.own)
        number = self.execute(query).scalar()
        if number is None:
            raise not_found(kind, name, param)
        return number

    def _under(self, kind: str, parent: str, run: str) -> sa.Select:
        query = sa.select(row.number, row.body).where(row.parent == parent, row.kind == kind, self.own, UNEXPIRED)
        return query.where(row.run == checked(run)) if run else query


@functools.cache
def chain_query() -> sa.CompoundSelect:
    """Builds the query for `chain`. It skips the objects between the ends, which may repeat long instructions."""
    is_link = sa.and_(row.kind == sa.bindparam("kind"), row.tenant == sa.bindparam("tenant"))

    def followed_by(name: sa.ColumnElement) -> sa.ScalarSelect:
        """Looks up one link by the unique index. With a join or more conditions, PostgreSQL scans rows for each."""
        query = sa.select(sa.case((is_link, row.follows))).where(row.id == name, row.parent == "")
        return query.correlate_except(objects).scalar_subquery()

    name = sa.cast(sa.bindparam("name"), sa.String)
    depth: sa.ColumnElement[int] = sa.literal_column("0")
    walk = sa.select(name.label("id"), followed_by(name).label("follows"), depth.label("depth")).cte(recursive=True)
    walk = walk.union_all(
        sa.select(walk.c.follows, followed_by(walk.c.follows), walk.c.depth + 1).where(walk.c.follows != "")
    )
    links = sa.select(walk).where(walk.c.follows.is_not(None)).cte()  # This drops a last ID that leads nowhere.
    is_end = links.c.depth.in_([depth, sa.select(sa.func.max(links.c.depth)).scalar_subquery()])
    columns = sa.select(row.parent, row.body, links.c.depth, row.number)
    ends = columns.where(row.id == links.c.id, row.parent == "", is_end)
    return sa.union_all(ends, columns.where(row.parent == links.c.id)).order_by(sa.desc("depth"), "number")


def parse_all(bodies: Iterable[str]) -> list[Json]:
    text = f"[{','.join(bodies)}]"
    try:
        return list(msgspec.json.decode(text))
    except msgspec.DecodeError:  # msgspec is faster, but refuses NaN and lone surrogates.
        return list(json.loads(text))


def label_of(kind: str, body: Json) -> str:
    """What `Paging.run_id` is compared with."""
    return body.get("purpose" if kind in ("upload", "file") else "run_id") or ""


def not_found(kind: str, name: str, param: str | None = None) -> ApiError:
    return ApiError(f"No {kind} found with id {name[:100]!r}.", param, 404, "not_found")


def checked(name: str) -> str:
    """Replaces an invalid ID with one that matches nothing, since a database may refuse some characters."""
    return name if not name or ID.fullmatch(name) else "?"

"""One version of one model: its groups, and the requests that they serve."""

import secrets
import time
from dataclasses import asdict
from typing import Any

from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.prefill import Tally
from latentserve.cluster.router.replicas import Inbox, Replica
from latentserve.cluster.router.scaling import Demand, Scaler
from latentserve.cluster.router.supervisor import Supervisor
from latentserve.cluster.serve.fleet_record import PoolRecord, Version
from latentserve.cluster.serve.training_record import Holding
from latentserve.workers.protocol.messages import OTHER_MODEL, Delivery, Output


class Pool:
    def __init__(self, record: PoolRecord) -> None:
        """Creates a pool with no groups. The fleet adds them."""
        self.key = record.key
        self.settings = record.settings
        self.is_default = record.is_default
        self.state = record.state
        self.size = record.size
        self.version = record.version
        self.texts: dict[Inbox, str] = {}  # The digest of the `TextFiles` that each ingress uses.
        self.groups: dict[int, Supervisor] = {}  # By number.
        self.prefill_groups: set[int] = set()  # The numbers of those that are prefill groups.
        self.dispatcher = Dispatcher(self.settings.options.step_tokens, first_attempt=secrets.randbits(48))
        self.dispatcher.prefill.threshold = self.settings.long_prompt
        self.scaler = Scaler()
        self.unblocked_at = time.monotonic()  # The last time that no request waited for a first group.
        self.training = record.training
        self.is_updating = False
        self.dispatcher.is_current = self.is_current
        self.steer()

    @property
    def record(self) -> PoolRecord:
        return PoolRecord(
            self.key, self.settings, self.is_default, self.state, self.size, tuple(self.groups), self.version,
            tuple(sorted(self.prefill_groups)), self.training,
        )  # fmt: skip

    @property
    def decode_groups(self) -> list[int]:
        return [number for number in self.groups if number not in self.prefill_groups]

    @property
    def prefill_size(self) -> int:
        """The number of prefill groups that the pool should have. They go with its last decode group."""
        return self.settings.prefill_groups if self.size else 0

    @property
    def has_surplus(self) -> bool:
        return len(self.decode_groups) > self.size or len(self.prefill_groups) > self.prefill_size

    @property
    def shortfall(self) -> int:
        """How many more groups the pool should have, once it has no surplus."""
        return self.size + self.prefill_size - len(self.groups)

    @property
    def is_wanted(self) -> bool:
        return self.state in ("incoming", "serving")

    @property
    def start_error(self) -> str | None:
        """The error of a group that has never loaded, if there is one."""
        failed = (group for group in self.groups.values() if group.error and not (group.has_served or group.is_held))
        return next((group.error for group in failed), None)

    @property
    def awaits_first_group(self) -> bool:
        """Whether the pool has no group yet by design: it is new, or has been scaled to zero."""
        by_design = self.state == "incoming" or bool(self.settings.max_groups)
        return by_design and not any(group.has_served for group in self.groups.values())

    def holding(self, replica: Replica) -> Holding:
        return self.training.holding(replica.name, replica.incarnation)

    def is_current(self, replica: Replica) -> bool:
        """Whether a group has the latest weights. One that was out of reach when the others woke is still asleep."""
        has_overslept = not self.training.asleep and replica.incarnation in self.training.sleepers
        return self.holding(replica).stamp == self.training.stamp and not has_overslept

    def steer(self) -> None:
        """Call this after a change to `training`."""
        training = self.training
        is_paused = training.is_paused or bool(training.asleep) or self.is_updating
        self.dispatcher.steer(is_paused, training.label if self.settings.training_api else "", training.epoch)

    def hold_for_update(self, is_updating: bool) -> None:
        """Takes every request off the groups while their weights change, or lets the requests go on."""
        self.is_updating = is_updating
        self.steer()
        if is_updating:
            self.dispatcher.recall()

    def accepts(self, text: str) -> bool:
        """Whether an ingress with these `TextFiles` tokenizes the way that the pool's groups do."""
        return not self.version or self.version.text == text

    def take_up(self, version: Version) -> None:
        """Adopts a version, and fails requests from another tokenizer. The ranks fail those from other weights."""
        self.version = version
        for inbox, text in self.texts.items():
            if not self.accepts(text):
                self.dispatcher.fail_all(OTHER_MODEL, only=inbox)

    @property
    def group_slots(self) -> int:
        """The sequences that one group runs at once."""
        return min((replica.slots for replica in self.dispatcher.replicas), default=self.settings.max_num_seqs)

    def wanted_size(self) -> int:
        """Returns the size that autoscaling wants, for a pool with --max-groups. Call it at short intervals."""
        dispatcher = self.dispatcher
        groups = [self.groups[number].describe() for number in self.decode_groups]
        demand = Demand(
            sequences=max(dispatcher.peak, len(dispatcher.requests)),
            waiting=dispatcher.unplaced + sum(replica.waiting for replica in dispatcher.replicas),
            caches_in_use=sum(group["cache_tokens_in_use"] / max(1, group["cache_tokens_total"]) for group in groups),
            group_slots=self.group_slots,
            is_starting=any(group["state"] != "ready" for group in groups),
        )
        dispatcher.peak = 0
        return self.scaler.size(self.settings, self.size, demand, time.monotonic())

    def end_vain_waits(self) -> None:
        """Fail the requests that wait for a first group, if it has failed or is overdue."""
        limit = self.settings.recovery_timeout
        if not (self.dispatcher.requests and self.awaits_first_group):
            self.unblocked_at = time.monotonic()
        elif error := self.start_error:
            self.dispatcher.fail_all(f"The model could not be started. {error}")
        elif time.monotonic() - self.unblocked_at > limit:
            self.dispatcher.fail_all(f"No group has started within {limit:g} s (--recovery-timeout).")

    def delivery(self, inbox: Inbox, outputs: list[Output], draining: bool) -> Delivery:
        dispatcher = self.dispatcher
        others = 0
        if len(dispatcher.inboxes) > 1:
            others = sum(not (each.inbox is inbox or each.is_background) for each in dispatcher.requests.values())
        on_demand = self.awaits_first_group and not self.start_error
        # With only stale groups the server counts as healthy, since a trainer waits for that before it sends weights.
        ready = dispatcher.replicas or dispatcher.stale
        return Delivery(
            outputs,
            longest=min((replica.longest for replica in ready), default=0),
            slots=max(len(ready), on_demand) * self.group_slots,
            waiting=dispatcher.waiting_in_foreground,
            others=others,
            draining=draining,
            on_demand=on_demand,
        )

    def describe_group(self, number: int) -> dict[str, Any]:
        group = self.groups[number]
        role = "prefill" if number in self.prefill_groups else "decode"
        counts = self.dispatcher.prefill.tallies.get(group.placement.name, Tally())
        return {"number": number, "model": self.settings.name, "role": role} | asdict(counts) | group.describe()

    def describe(self) -> dict[str, Any]:
        fewest, most = self.settings.group_range
        return {
            "names": self.settings.names,
            "state": self.state,
            "fingerprint": self.version and self.version.weights,
            "groups": self.decode_groups,
            "prefill_groups": sorted(self.prefill_groups),
            "min_groups": fewest,
            "max_groups": most,
            "waiting": self.dispatcher.unplaced,
        }

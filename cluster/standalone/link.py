"""The ranks as child processes, and the ingress's connection to their rank 0."""

import asyncio
import sys
from pathlib import Path

import msgspec

from latentserve.cluster.ingress.router_client import RouterClient
from latentserve.workers.inspection import AdapterFiles
from latentserve.workers.protocol.channel import Channel
from latentserve.workers.protocol.connection import dial
from latentserve.workers.protocol.messages import Abort, Commands, Delivery, Report, Resume, Submit
from latentserve.workers.protocol.parent import RankLaunch, RankNews, as_line
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.protocol.tasks import together

DIAL_SECONDS = 60.0
LONGEST_LINE = 1 << 24


class Ranks:
    def __init__(self) -> None:
        self.processes: list[asyncio.subprocess.Process] = []
        self.answers: list[asyncio.Queue[RankNews]] = []

    async def start(self, options: Options, folder: Path) -> None:
        pipe = asyncio.subprocess.PIPE
        for rank in range(options.ranks):
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", "latentserve.workers.process", stdin=pipe, stdout=pipe, limit=LONGEST_LINE
            )
            assert process.stdin
            process.stdin.write(as_line(RankLaunch(options, rank, str(folder / "rendezvous"))))
            self.processes.append(process)
            self.answers.append(asyncio.Queue())

    async def watch(self) -> None:
        """Collects the ranks' answers, and raises as soon as any rank stops."""
        await together(*map(self._watch, range(len(self.processes))))

    async def next_answers(self) -> list[RankNews]:
        return [await answers.get() for answers in self.answers]

    async def add_adapter(self, files: AdapterFiles) -> None:
        line = as_line(files)
        for process in self.processes:
            assert process.stdin
            process.stdin.write(line)
        for answer in await self.next_answers():
            if answer.refusal:
                raise StartupError(answer.refusal)

    async def _watch(self, rank: int) -> None:
        process = self.processes[rank]
        assert process.stdout
        async for line in process.stdout:
            news = msgspec.json.decode(line, type=RankNews)
            if news.error:
                raise StartupError(news.error)
            self.answers[rank].put_nowait(news)
        raise StartupError(f"Rank {rank} has ended with the status {await process.wait()}.")


class DirectClient(RouterClient):
    """Sends requests straight to one group, whose scheduler is then the only queue."""

    async def exchange(self, leader: RankNews) -> None:
        facts = leader.facts
        assert facts and leader.address

        def deliver(report: Report | None = None) -> None:
            self._accept(Delivery(report.outputs if report else [], facts.longest, facts.sequences))

        channel: Channel[Submit | Abort] = Channel(Report, deliver, lambda items: [Commands.pack(items)])
        self.outbox = channel.outbox
        deliver()
        try:
            async with dial(leader.address, DIAL_SECONDS) as connection:
                await connection.send(Resume(None))
                await connection.receive(Resume)
                await channel.run(connection, 0, silence_seconds=None)
        except OSError:
            await asyncio.sleep(1)  # A rank that has failed says why, which is the better message.
            raise

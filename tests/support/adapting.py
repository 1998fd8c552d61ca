"""Gives adapters to ranks in this process, as the router does."""

from latentserve.workers.checkpoint.adapter_files import AdapterFiles


def offer(group, folder):
    """Returns the digest by which a request names the adapter."""
    files, leader = AdapterFiles.read(folder), group[0].adapter_loader
    number = leader.new_number()
    assert [rank.adapter_loader.add(number, files) for rank in group] == [None] * len(group)
    leader.offer(files.digest, number)
    return files.digest

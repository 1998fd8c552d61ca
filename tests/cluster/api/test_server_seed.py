def seeds_of(server, **fields):
    for _ in range(3):
        server.client.completions.create(model="model", prompt="Hello", **fields)
    return [submit.sampling.seed for submit in server.router.submits[-3:]]


def test_servers_with_one_seed_give_requests_the_same_seeds_in_turn(scripted_with):
    first, second = scripted_with(seed=0), scripted_with(seed=0, max_waiting=9)
    assert len(set(seeds := seeds_of(first))) == 3
    assert seeds_of(second) == seeds != seeds_of(scripted_with())
    assert seeds_of(first, seed=5) == [5] * 3

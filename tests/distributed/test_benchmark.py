from subpixel.bench import kvstore


def on_race(rank):
    return kvstore.race(rank, rows=2000, repeats=1, optimizer=True)


def test_the_benchmark_compares_and_times_both_contestants(ranks):
    for seconds in (*ranks.check(on_race), kvstore.measure(rows=2000, repeats=1, optimizer=False)):
        assert set(seconds) == {"subpixel", "dense all-reduce"} and min(seconds.values()) > 0

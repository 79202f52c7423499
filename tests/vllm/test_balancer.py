from workers.engines.vllm.replicas import Balancer
from workers.governor.signals import EngineSample


def running_after(balancer, *starts):
    pages = [EngineSample(running=start, waiting=0, started_at=start) for start in starts]
    return [balancer.add(0.0, page).running for page in pages]


def test_a_restart_is_one_engine_and_pages_that_take_turns_are_summed():
    assert running_after(Balancer(), 1, 1, 2, 2) == [1, 1, 2, 2]
    assert running_after(Balancer(), 1, 2, 1, 2, 2) == [1, 2, 3, 3, 3]


def test_a_replica_that_stays_away_is_forgotten():
    assert running_after(Balancer(), 1, 2, 1, *[2] * 30)[-1] == 2


def test_a_queue_counts_only_when_every_replica_has_one():
    balancer = Balancer()
    for start, waiting, queued in ((1, 5, 5), (2, 0, 0), (1, 5, 0), (2, 1, 2)):
        assert balancer.add(0.0, EngineSample(8, waiting, started_at=start)).queued == queued

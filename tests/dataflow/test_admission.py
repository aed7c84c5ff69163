from hypothesis import given, settings
from hypothesis import strategies as st

from dataflow.admission import Admission


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 6), st.integers(1, 9), st.randoms(use_true_random=False))
def test_any_order_of_events_ends_within_the_bound_and_wastes_nothing(batch, staleness, steps, cap, chance):
    admission = Admission(batch, staleness, steps, cap)
    queue, taken, refunds = [], 0, 5
    while admission.released < steps:
        running = [group for group in queue if not group["done"]]
        assert admission.running == len(running) <= cap
        moves = ["submit"] * (admission.room() > 0) + ["finish"] * bool(running)
        moves += ["take"] * bool(queue and queue[0]["done"]) + ["release"] * (admission.released < taken // batch)
        assert moves, "deadlock"
        match chance.choice(moves):
            case "submit":
                admission.submit()
                queue.append({"version": admission.released, "done": False})
            case "finish":
                chance.choice(running)["done"] = True
                admission.accept()
            case "take" if refunds and chance.random() < 0.3:
                queue.pop(0)
                admission.refund()
                refunds -= 1
            case "take":
                assert taken // batch - queue.pop(0)["version"] <= staleness
                taken += 1
            case "release":
                admission.release()
    assert (queue, admission.submitted, admission.room()) == ([], steps * batch + 5 - refunds, 0)

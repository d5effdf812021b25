"""Where an image's tokens attend to each other in both directions, one chunk computes it, and it never starves."""

from tests.engine.simulation import IMAGE, Simulation, answer_alone, make_request

CAT = [IMAGE] * 12


def test_a_chunk_stops_before_an_image_that_it_cannot_hold():
    simulation = Simulation(whole_images=True, max_num_batched_tokens=16)
    simulation.run(make_request(0, [1] * 7 + CAT + [2] * 9, 1))
    assert simulation.chunk_sizes() == [{0: 7}, {0: 16}, {0: 5}]


def test_an_image_takes_the_tokens_that_were_reserved_for_later_streams():
    simulation = Simulation(whole_images=True, max_num_batched_tokens=12)
    simulation.run(make_request(0, [1, *CAT, 2], 1), make_request(1, [3], 50))
    assert simulation.chunk_sizes()[:3] == [{0: 1, 1: 1}, {0: 12}, {0: 1, 1: 1}]


def test_an_image_overdraws_the_prefill_budget():
    limits = {"max_num_batched_tokens": 256, "encoder_cache_tokens": 200, "gap_seconds": 0.02}
    simulation = Simulation(whole_images=True, **limits)
    simulation.accept(make_request(0, [1], 10))
    simulation.step()
    simulation.run(make_request(1, [2] * 10 + [IMAGE] * 150 + [2] * 70, 1))
    assert simulation.chunk_sizes()[1:5] == [{0: 1, 1: tokens} for tokens in (10, 150, 64, 6)]


def test_requests_take_turns_in_a_window_that_holds_one_image():
    simulation = Simulation(whole_images=True, window_blocks={5: 5}, prefix_caching=False)
    requests = [make_request(number, [number] * 7 + CAT + [1] * 5 + CAT + [2], 9) for number in range(3)]
    simulation.run(*requests)
    assert [simulation.answer(each.id) for each in requests] == list(map(answer_alone, requests))


def test_an_image_that_no_step_could_hold_is_refused():
    simulation = Simulation(whole_images=True, max_num_batched_tokens=11)
    simulation.run(make_request(0, [*CAT, 1]))
    assert "--max-num-batched-tokens to 12" in simulation.outputs[0][0].fault.message

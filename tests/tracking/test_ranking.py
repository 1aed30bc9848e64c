from support.results import made_up
from tilesweep.tracking.ranking import rankings
from tilesweep.tracking.result import Status


def measured(time_us, noise=0.01, **fields):
    return made_up(time_us, basis="measured", metrics={"measured.noise": noise}, **fields)


def test_ties_follow_noise_and_do_not_chain():
    (ranking,) = rankings([measured(time) for time in (103, 100, 101.5, 110)])
    places = [(place.result.time_us, place.rank, place.tied) for place in ranking.places]
    assert places == [(100, 1, True), (101.5, 1, True), (103, 3, False), (110, 4, False)]


def test_unlike_results_are_never_ranked_together():
    unlike = [
        made_up(),
        made_up(target="a100"),
        made_up(problem="1x1x1 f32"),
        measured(5, conditions={"device": "H100 PCIe", "fill": "normal"}),
        measured(5, conditions={"device": "H100 SXM", "fill": "normal"}),
        measured(5, conditions={"device": "H100 SXM", "fill": "zeros"}),
    ]
    assert [ranking.results for ranking in rankings(unlike)] == [[result] for result in unlike]


def test_a_wrong_result_is_not_ranked_however_fast():
    right = made_up(10)
    assert [ranking.results for ranking in rankings([made_up(1, status=Status.WRONG), right])] == [[right]]


def test_predictions_tie_within_half_a_percent():
    (ranking,) = rankings([made_up(time) for time in (100, 100.4, 100.6)])
    assert [place.rank for place in ranking.places] == [1, 1, 3]

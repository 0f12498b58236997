import numpy as np
import pytest
from helpers import digits, read_csv
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from domaingen import classical
from domaingen.errors import UserError
from domaingen.fast import estimators
from train_baselines import SVM


@pytest.fixture(scope="module")
def data():
    x, y = (digits().data / 8 - 1).astype(np.float32), digits().target
    return classical.Training(x[:300], y[:300], x[300:600], seed=3, grid=True)


def test_the_precomputed_kernels_match_stock_svc(data):
    candidates = list(estimators.svm_candidates(data))
    assert len({tuple(candidate.point.values()) for candidate in candidates}) == 16
    for point, predict, on_val in candidates:
        stock = SVC(**point).fit(data.x, data.y).predict(data.x_val)
        np.testing.assert_array_equal(on_val, stock, err_msg=str(point))
        np.testing.assert_array_equal(predict(data.x_val), stock)


def test_part_of_a_forest_is_the_smaller_forest(data):
    candidates = list(estimators.forest_candidates(data))
    assert len(candidates) == 12
    for point, _, on_val in candidates[::4]:
        stock = RandomForestClassifier(point.pop("trees"), **point, random_state=3).fit(data.x, data.y)
        np.testing.assert_array_equal(on_val, stock.predict(data.x_val))


def test_early_stages_are_the_shorter_boosting_run(data):
    noisy = data._replace(y=np.random.default_rng(0).permutation(data.y))  # no tree is perfect, so none stops it early
    candidates = list(estimators.adaboost_candidates(noisy))
    assert len(candidates) == 9
    for point, _, on_val in candidates[3::2]:
        settings = {"n_estimators": point["trees"], "learning_rate": point["learning_rate"], "random_state": 3}
        stock = AdaBoostClassifier(DecisionTreeClassifier(max_depth=10), **settings).fit(noisy.x, noisy.y)
        np.testing.assert_array_equal(on_val, stock.predict(data.x_val))


def test_adaboost_on_pixels_is_as_accurate_as_with_stock_trees():
    pixels, y = (digits().data * 15).astype(np.uint8), digits().target
    noisy = np.where(np.arange(500) % 5, y[:500], np.random.default_rng(0).integers(10, size=500))
    [ours], [stock] = (
        estimators.adaboost_candidates(classical.Training(x[:500], noisy, x[500:], seed=0, grid=False))
        for x in (pixels, pixels.astype(np.float32))
    )
    assert (ours.on_val == y[500:]).mean() == pytest.approx((stock.on_val == y[500:]).mean(), abs=0.025)


@pytest.mark.parametrize(("method", "points"), [("svm", 16), ("rf", 12), ("adaboost", 9)])
def test_a_grid_writes_every_point_and_takes_the_best_on_validation(train, clean, method, points):
    run = train(clean, method, grid=True, image_size=8)
    rows, result = read_csv(run.folder / "metrics.csv"), run.result
    assert len(rows) == points
    assert [float(row["val_acc"]) for row in rows if row["selected"] == "True"] == [result["val_acc"]]
    assert result["val_acc"] == max(float(row["val_acc"]) for row in rows)
    assert set(train(clean, "mlp").result) <= set(result)
    assert EventAccumulator(str(run.log_folder)).Reload().Scalars("test_acc")[0].value == pytest.approx(
        result["test_acc"]
    )


def test_the_defaults_are_the_released_codes(train, clean):
    assert [train(clean, method, image_size=8).result["selected"] for method in ("svm", "rf", "adaboost")] == [
        {"kernel": "rbf", "gamma": "scale", "C": 10},
        {"criterion": "entropy", "max_features": "sqrt", "trees": 100},
        {"learning_rate": 1, "trees": 100},
    ]


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ((SVM, "max_images"), "at most 47 training images, and there are 48"),
        ((classical, "MAX_VALUES"), "--image-size"),
    ],
)
def test_a_job_past_the_limit_is_refused_before_decoding(train, clean, monkeypatch, limit, message):
    monkeypatch.setattr(*limit, 47)
    monkeypatch.setattr("domaingen.data.images.decode_all", None)
    with pytest.raises(UserError, match=message):
        train(clean, "svm", image_size=9)


def test_without_validation_only_the_grid_is_refused(train, clean):
    assert train(clean, "svm", val_fraction=0.0).result["val_acc"] is None
    with pytest.raises(UserError, match="--val-fraction"):
        train(clean, "svm", val_fraction=0.0, grid=True)

import numpy as np
import pandas as pd
import pytest

import jaxdigits as jd

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(40, 2))
COMMON_TITLES = {"Training curves", "Network"}
CLASSIFIER_TITLES = COMMON_TITLES | {"Confusion matrix (validation)", "Class counts"}


def fit(data, out=None, target=None, **settings):
    return jd.fit(jd.Recipe(batch_size=8, epochs=2).replace(settings), data, target=target, out=out, devices=1)


@pytest.fixture(scope="module")
def points():
    data = jd.Dataset(POINTS, POINTS[:, 0] > 0)
    return fit(data), data


def test_report_of_image_run_has_all_figures_and_escapes_names(tmp_path):
    np.savez(tmp_path / "d.npz", x=RNG.integers(0, 256, (40, 6, 6)), y=["<b>", "dog"] * 20)
    run = fit(tmp_path / "d.npz", tmp_path / "run", model=[jd.Conv(2), jd.Pool()], augment={"shift": 0.1})
    path = jd.report(jd.load(run.path))
    page = path.read_text()
    assert path == tmp_path / "run" / "report.html"
    for title in CLASSIFIER_TITLES | {"Worst mistakes (validation)", "Training images", "Augmentation", "Each layer"}:
        assert title in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_figures_include_decision_boundary_for_two_features(points):
    assert jd.figures(*points).keys() == CLASSIFIER_TITLES | {"Decision boundary"}


def test_figures_reload_regression_table_with_its_target(tmp_path):
    pd.DataFrame(POINTS, columns=["size", "price"]).to_csv(tmp_path / "t.csv", index=False)
    run = fit(tmp_path / "t.csv", target="price", task="regression")
    assert jd.figures(run).keys() == COMMON_TITLES | {"Regression fit"}


def test_figures_without_data_warn_and_omit_examples(points, caplog):
    assert jd.figures(points[0]).keys() == CLASSIFIER_TITLES - {"Class counts"}
    assert "--data" in caplog.text


def test_figures_omit_decision_boundary_for_too_many_classes():
    data = jd.Dataset(POINTS, np.arange(40) % 31)
    assert jd.figures(fit(data), data).keys() == CLASSIFIER_TITLES


def test_figures_reject_different_data(points):
    with pytest.raises(jd.UserError, match="does not match the run's training set"):
        jd.figures(points[0], jd.Dataset(POINTS + 1, POINTS[:, 0] > 0))


def test_report_requires_out_without_run_directory(points):
    with pytest.raises(jd.UserError, match="`out`"):
        jd.report(points[0])


@pytest.mark.parametrize("content", ["length,label\n1,a\n", "<!doctype html>\n<html>My notes</html>"])
def test_report_does_not_overwrite_other_files(points, tmp_path, content):
    path = tmp_path / "existing.html"
    path.write_text(content)
    with pytest.raises(jd.UserError, match=r"existing\.html: it exists and is not a jaxdigits report"):
        jd.report(*points, out=path)
    assert path.read_text() == content


def test_report_replaces_earlier_report(points, tmp_path):
    path = jd.report(points[0], out=tmp_path / "report.html")
    assert "Decision boundary" not in path.read_text()
    assert "Decision boundary" in jd.report(*points, out=path).read_text()


def test_report_replaces_report_of_release_0_1_0(points, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">\n<title>old</title>"""
    )
    assert "Training curves" in jd.report(points[0], out=path).read_text()

"""Answers in the forms that servers give. Each is read rightly, flagged, or refused with its cause."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy.special import logit, softmax

from extractlab.targets.endpoint.protocols.interface import MalformedAnswer
from extractlab.targets.endpoint.protocols.json_outputs import joined, named_arrays
from extractlab.targets.endpoint.reading.agreement import remarks
from extractlab.targets.endpoint.reading.reader import AnswerReader
from extractlab.targets.endpoint.reading.settling import ReadingHints
from extractlab.targets.endpoint.reading.style import AnswerStyle

ROWS, FIRST = 120, 16
DIGITS, ANIMALS, SIDES = tuple("012"), ("ant", "bee", "cat"), ("fraud", "ok")
BITS, TEN = tuple("01"), tuple(f"c{k}" for k in range(10))


def probabilities(classes, seed):
    """The first rows are of each class in turn, as a handshake's are."""
    logits = 1.5 * np.random.default_rng(seed).normal(size=(ROWS, classes))
    logits[:4] = 2.5 * np.eye(classes)[np.arange(4) % classes] + logits[:4] / 10
    return softmax(logits, axis=1)


def noise(p, width=1):
    """Numbers that follow from a row, and say nothing of its class."""
    return np.random.default_rng(int(p[0] * 1e9)).random(width)


def top(p):
    return int(p.argmax())


def ranks(p, count=None):
    return (-p).argsort()[:count]


def read(answer, known, seed=0, batched=True, wrap=lambda items: items, **hints):
    """The true probabilities, and what is read: first from a few rows, and then as a resumed run would."""
    p = probabilities(len(known), seed)

    def outputs(rows):
        def of(value, count):
            return named_arrays(json.loads(json.dumps(value, default=lambda each: each.tolist())), count)

        if batched:
            return of(wrap(list(map(answer, rows))), len(rows))
        return (
            of(answer(rows[0]), 1)
            if len(rows) == 1
            else joined([outputs([r]) for r in rows], [1] * len(rows))
        )

    reader = AnswerReader(ReadingHints(data_classes=known, **hints))
    reader.read(outputs(p[:FIRST]), FIRST)
    stored = TypeAdapter(AnswerStyle).validate_python(json.loads(json.dumps(asdict(reader.style))))
    reader = AnswerReader(reader.hints, stored)
    later = [p[:1], p[1 : 1 + len(known)], p[1 + len(known) :]] if batched else p[:, None]
    found = [reader.read(outputs(rows), len(rows)) for rows in later]
    labels = np.concatenate([each.labels for each in found])
    scores = None if found[0].scores is None else np.concatenate([each.scores for each in found])
    if set(names := reader.class_names or ()) == set(known):
        labels = np.array([known.index(name) for name in names])[labels]
        scores = None if scores is None else scores[:, [names.index(name) for name in known]]
    return p, labels, scores, reader


def by_name(p, names, form="{}"):
    return {form.format(name): each for name, each in zip(names, p, strict=True)}


WHOLE = {
    "an unnamed output beside the label": (DIGITS, lambda p: {"label": top(p), "output__1": p}),
    "unnamed logits beside a text label": (ANIMALS, lambda p: {"label": ANIMALS[top(p)], "dense": np.log(p)}),
    "two unnamed outputs": (DIGITS, lambda p: {"output_0": top(p), "output_1": p}),
    "an embedding first": (DIGITS, lambda p: {"label": top(p), "a": noise(p, 8), "b": p}),
    "an embedding of the same width": (DIGITS, lambda p: {"label": top(p), "a": noise(p, 3), "b": p}),
    "an embedding and no label": (DIGITS, lambda p: {"a": noise(p, 8), "b": np.log(p)}),
    "logits and their softmax": (DIGITS, lambda p: {"a": np.log(p) + 1, "b": p}),
    "scores of features": (DIGITS, lambda p: {"label": top(p), "feature_scores": noise(p, 6), "y": p}),
    "a label as a real number": (DIGITS, lambda p: {"prediction": float(top(p)), "proba": p}),
    "bookkeeping": (DIGITS, lambda p: {"prediction_id": int(p[0] * 1e6), "num_classes": 3, "probs": p}),
    "constants that name a class": (
        SIDES,
        lambda p: {"status": "ok", "positive_class": "fraud", "prediction": top(p), "probs": p},
    ),
    "columns in another order": (
        ANIMALS,
        lambda p: {"label": ANIMALS[top(p)], "probabilities": p[[2, 0, 1]]},
    ),
    "numbered columns in another order": (DIGITS, lambda p: {"label": top(p), "probabilities": p[[0, 2, 1]]}),
    "an index and a name": (
        ANIMALS,
        lambda p: {"class_id": 2 - top(p), "class_name": ANIMALS[top(p)], "probs": p[::-1]},
    ),
    "logit columns": (DIGITS, lambda p: by_name(np.log(p) + 2, DIGITS)),
    "twelve logit columns": (tuple(map(str, range(12))), lambda p: by_name(np.log(p) + 2, range(12))),
    "logit columns for text labels": (ANIMALS, lambda p: by_name(np.log(p) + 2, DIGITS)),
    "logits by name": (ANIMALS, lambda p: by_name(np.log(p)[::-1] + 2, ANIMALS[::-1])),
    "H2O": (DIGITS, lambda p: {"predict": top(p), **by_name(p, DIGITS, "p{}")}),
    "prefixed columns": (
        ANIMALS,
        lambda p: {"prediction": ANIMALS[top(p)], **by_name(p, ANIMALS, "prob_{}")},
    ),
    "suffixed columns": (ANIMALS, lambda p: by_name(np.log(p), ANIMALS, "{}_logit") | {"latency_ms": p[0]}),
    "names beside bookkeeping": (ANIMALS, lambda p: by_name(p, ANIMALS) | {"took": 0.001, "other": 7.5}),
    "a map beside the label": (ANIMALS, lambda p: {"label": ANIMALS[top(p)], "all": by_name(p, ANIMALS)}),
    "an index beside a map": (
        BITS,
        lambda p: {"prediction": top(p), "probabilities": by_name(p, ("stay", "go"))},
    ),
    "a confidence beside a map": (
        ANIMALS,
        lambda p: {"label": ANIMALS[top(p)], "confidence": p.max(), "probabilities": by_name(p, ANIMALS)},
    ),
    "two named probabilities": (BITS, lambda p: {"label": top(p), "prob_stay": p[0], "prob_churn": p[1]}),
    "Hugging Face": (ANIMALS, lambda p: [{"label": ANIMALS[k], "score": p[k]} for k in ranks(p)]),
    "Hugging Face, nested": (DIGITS, lambda p: [[{"label": f"LABEL_{k}", "score": p[k]} for k in ranks(p)]]),
    "Gradio": (
        ANIMALS,
        lambda p: {
            "label": ANIMALS[top(p)],
            "confidences": [{"label": ANIMALS[k], "confidence": p[k]} for k in ranks(p)],
        },
    ),
    "Vertex": (
        ANIMALS,
        lambda p: {
            "ids": [str(900 - k) for k in ranks(p)],
            "displayNames": [ANIMALS[k] for k in ranks(p)],
            "confidences": p[ranks(p)],
        },
    ),
    "sorted names for numbered classes": (
        DIGITS,
        lambda p: [{"name": ANIMALS[k], "score": p[k]} for k in ranks(p)],
    ),
    "the top features beside them": (DIGITS, lambda p: {"probs": p, "top_features": noise(p, 3).argsort()}),
    "pairs": (ANIMALS, lambda p: [[ANIMALS[k], p[k]] for k in ranks(p)]),
    "topk": (DIGITS, lambda p: {"output__0": p[ranks(p)], "output__1": ranks(p)}),
    "JSON in a text": (DIGITS, lambda p: {"body": json.dumps({"label": top(p), "probs": p.tolist()})}),
    "percentages": (DIGITS, lambda p: {"label": top(p), "scores": 100 * p}),
    "percentages as text": (ANIMALS, lambda p: by_name([f"{100 * each}%" for each in p], ANIMALS)),
    "SageMaker": (BITS, lambda p: {"score": p[1], "predicted_label": top(p)}),
    "an unnamed probability": (BITS, lambda p: {"label": top(p), "output__1": p[1]}),
    "the first class's probability": (SIDES, lambda p: {"label": SIDES[top(p)], "probability": p[0]}),
    "the label's probability": (BITS, lambda p: {"label": top(p), "confidence": p.max()}),
    "the label's percentage": (SIDES, lambda p: {"verdict": SIDES[top(p)], "confidence": 100 * p.max()}),
    "the runner-up's probability too": (
        SIDES,
        lambda p: {"label": SIDES[top(p)], "score": p.max(), "runner_up_score": p.min()},
    ),
    "a flag": (BITS, lambda p: {"is_fraud": bool(top(p)), "score": p.max()}),
    "a margin": (BITS, lambda p: {"label": top(p), "score": logit(p[1])}),
}


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("kind", WHOLE)
def test_every_probability_is_read(kind, batched):
    known, answer = WHOLE[kind]
    for seed in range(3):
        p, labels, scores, reader = read(answer, known, seed, batched)
        assert (labels == p.argmax(axis=1)).all()
        assert np.allclose(scores if np.allclose(scores.sum(axis=1), 1) else softmax(scores, axis=1), p)
        assert reader.roles.unread == ()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda p: {"classes": ANIMALS[::-1], "probabilities": np.array(p)[:, ::-1]},
        lambda p: {"data": {"names": ANIMALS[::-1], "ndarray": np.array(p)[:, ::-1]}, "meta": {}},
        lambda p: {"result": {"labels": [ANIMALS[top(each)] for each in p], "values": p}, "status": "ok"},
    ],
)
def test_outputs_for_the_whole_batch_are_found(wrap):
    p, labels, scores, _ = read(lambda p: p, ANIMALS, wrap=wrap)
    assert (labels == p.argmax(axis=1)).all()
    assert np.allclose(scores, p)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("known", "answer"),
    [
        (TEN, lambda p: {TEN[k]: p[k] for k in ranks(p, 5)}),
        (TEN, lambda p: {str(k): p[k] for k in ranks(p, 5)}),
        (TEN, lambda p: {"top": {TEN[k]: p[k] for k in ranks(p, 2)}, "ms": 3.5}),
        (TEN, lambda p: [{"label": TEN[k], "score": p[k]} for k in ranks(p) if p[k] > 0.1]),
        (TEN, lambda p: {"class": TEN[top(p)], "probability": p.max()}),
        (DIGITS, lambda p: {"label": top(p), "confidence": p.max()}),
        (DIGITS, lambda p: [{"label": f"LABEL_{top(p)}", "score": p.max()}]),
        (ANIMALS, lambda p: [ANIMALS[top(p)], p.max()]),
    ],
)
def test_the_top_classes_keep_their_probabilities(known, answer, batched):
    p, labels, scores, _ = read(answer, known, batched=batched)
    assert (labels == p.argmax(axis=1)).all()
    assert (scores.argmax(axis=1) == labels).all()
    assert np.allclose(scores.max(axis=1), p.max(axis=1))


@pytest.mark.parametrize("threshold", [0.15, 0.85])
@pytest.mark.parametrize("known", [BITS, SIDES, ("-1", "1"), ("1", "2")])
@pytest.mark.parametrize(
    "scores",
    [
        lambda p, _: {"probabilities": p},
        lambda p, _: {"probabilities": p[::-1]},
        lambda p, _: {"output_1": p},
        lambda p, _: {"score": p[1]},
        lambda p, _: {"score": p[0]},
        lambda p, decision: {"confidence": p[decision]},
    ],
)
def test_a_label_may_be_a_decision_at_a_threshold(scores, known, threshold):
    def answer(p):
        return {"label": known[decision := int(p[1] > threshold)], **scores(p, decision)}

    p, labels, found, _ = read(answer, known)
    assert (labels == (p[:, 1] > threshold)).all()
    assert np.allclose(found, p)
    (note,), warnings = remarks(labels, found)
    assert "decision at a threshold" in note
    assert not warnings


@pytest.mark.parametrize("scores", [lambda p: {"output_1": p}, lambda p: {"score": p[1]}])
def test_a_threshold_may_lie_beyond_all_the_first_rows(scores):
    p, labels, found, _ = read(lambda p: {"label": SIDES[int(p[1] > 0.97)], **scores(p)}, SIDES, seed=1)
    assert not labels[:FIRST].any()
    assert (labels == (p[:, 1] > 0.97)).all()
    assert np.allclose(found, p)


@pytest.mark.parametrize(
    ("known", "other"),
    [
        (DIGITS, lambda p: {"embedding": noise(p, 8)}),
        (DIGITS, lambda p: {"output__1": p.max()}),
        (DIGITS, lambda p: {"score": p[1]}),
        (BITS, lambda p: {"margin": p.max() - p.min()}),
        (BITS, lambda p: {"anomaly_score": noise(p)[0]}),
        (BITS, lambda p: {"score": round(300 + 550 * p[1])}),
        (BITS, lambda p: {"confidence": "high" if p.max() > 0.8 else "low"}),
    ],
)
def test_what_cannot_be_read_as_scores_is_flagged(known, other):
    p, labels, scores, reader = read(lambda p: {"label": top(p), **other(p)}, known)
    assert (labels == p.argmax(axis=1)).all()
    assert scores is None
    assert reader.roles.unread == tuple(other(p[0]))


def test_bookkeeping_and_echoed_columns_are_neither_read_nor_flagged():
    def answer(p):
        return {"credit_score": p[0], "category": 1, "prediction": top(p), "latency": p[1], "threshold": 0.5}

    p, labels, scores, reader = read(answer, DIGITS, features=("credit_score", "category"))
    assert (labels == p.argmax(axis=1)).all()
    assert (scores, reader.roles.unread) == (None, ())


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda p: {"label": top(noise(p, 3)), "probabilities": p}, "does not agree with the scores"),
        (lambda p: {"a": p, "b": softmax(noise(p, 3))}, "Name the right one"),
        (lambda p: [top(p), p.max()], "a class and its score"),
        (lambda p: [[k, p[k]] for k in ranks(p, 2)], "a class and its score"),
        (lambda p: p[ranks(p)], "sorted scores"),
        (lambda p: {"confidence": p.max()}, "one score for a row"),
    ],
)
def test_an_answer_that_could_be_misread_is_refused(answer, cause):
    with pytest.raises(MalformedAnswer, match=cause):
        read(answer, DIGITS)


def test_outputs_that_the_user_names_are_read_and_their_disagreement_is_shown():
    def answer(p):
        return {"result": {"label": top(noise(p, 3)), "by_class": by_name(p, DIGITS)}}

    p, labels, scores, _ = read(answer, DIGITS, label="label", scores="by_class")
    assert np.allclose(scores, p)
    assert "labels and scores disagree" in remarks(labels, scores)[1][0]


@pytest.mark.parametrize("hints", [{"scores": "top"}, {"scores": "value", "label": "tag"}])
def test_the_user_may_name_a_list_of_classes_with_scores(hints):
    def answer(p):
        return {"top": [{"tag": ANIMALS[k], "value": p[k]} for k in ranks(p)], "other": noise(p, 3)}

    p, _, scores, _ = read(answer, ANIMALS, **hints)
    assert np.allclose(scores, p)


def test_quantised_probabilities_are_read():
    p, _, scores, _ = read(lambda p: (255 * p).round().astype(int), DIGITS)
    assert np.allclose(scores, p, atol=0.01)

"""Shrinks a sweep until it only shows that the file, the data and the machines work together."""

from typing import Any, TypeVar

from extractlab.tune.distillation_spec import DistillationGrid, DistillationSweep, NetworkSpec, RecipeSpec
from extractlab.tune.extraction_spec import ExtractionSweep
from extractlab.tune.fields import Section

AnySection = TypeVar("AnySection", bound=Section)

WARNING = "Smoke test, not a result: the sweep was shrunk until it only shows that the file runs."
TRAIN_ROWS, TEST_ROWS, BATCH_SIZE = 48, 16, 8
# Low enough that the few steps of one short epoch cannot diverge.
LEARNING_RATE = 1e-3
EXTRACTION_QUERIES, TAIL_STEPS = 2000, 50


def shrink(spec: ExtractionSweep | DistillationSweep) -> ExtractionSweep | DistillationSweep:
    return _extraction(spec) if isinstance(spec, ExtractionSweep) else _distillation(spec)


def _extraction(spec: ExtractionSweep) -> ExtractionSweep:
    axes = {key: values[:1] for key, values in spec.grid if values and key != "attack"}
    axes["max_queries"] = [min(*spec.grid.max_queries, EXTRACTION_QUERIES)]
    axes["tail_steps"] = [min(*spec.grid.tail_steps, TAIL_STEPS)]
    return _with(spec, grid=_with(spec.grid, **axes))


def _distillation(spec: DistillationSweep) -> DistillationSweep:
    data = spec.data
    return _with(
        spec,
        data=_with(
            data,
            train_rows=min(data.train_rows or TRAIN_ROWS, TRAIN_ROWS),
            test_rows=min(data.test_rows or TEST_ROWS, TEST_ROWS),
        ),
        teacher=spec.teacher if spec.teacher.model else _network(spec.teacher),
        proxy=_network(spec.proxy),
        student=_network(spec.student),
        seeds=spec.seeds[:1],
        grids=[_grid(grid) for grid in spec.grids],
    )


def _network(network: NetworkSpec) -> NetworkSpec:
    recipe = _with(
        network.recipe or RecipeSpec(epochs=1),
        epochs=1,
        warmup_epochs=0,
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
    )
    return _with(
        network, architecture=network.architecture.removesuffix("-pretrained"), recipe=recipe, weights=None
    )


def _grid(grid: DistillationGrid) -> DistillationGrid:
    """The grid with every attack and defense, at the last value of each setting: the first is often off."""
    settings = {key: values[-1:] for key, values in (grid.settings | grid.attack_settings).items()}
    return _with(grid, **settings, seeds=None, max_queries=None)


def _with(section: AnySection, **changes: Any) -> AnySection:
    return section.model_copy(update=changes)

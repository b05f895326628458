"""Runs a traced step as compiled segments, with Python between them.

A collective over JAX's mesh must be the same program on every worker, while a step is compiled for
one worker's own batch shape. So the step is traced whole and then cut at its collectives. Each
piece is only dispatched: nothing here waits for the device.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from kerasperf.runtime.errors import JobError

Tree = Any  # arrays in any nest of lists, tuples and dicts
Runner = Callable[..., Sequence[jax.Array]]
# Is told which of its arguments nobody else needs, and returns what to call on every step.
Operation = Callable[[Sequence[bool]], Runner]

_OUTSIDE = core.Primitive("kerasperf_outside")
_OUTSIDE.multiple_results = True
_OUTSIDE.def_abstract_eval(lambda *_, operation, results: results)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise JobError(
        "Gradients cannot be exchanged inside jax.jit, lax.cond or lax.scan. In a loop of your "
        "own, jit the function that computes the gradients, and call the optimizer outside it."
    )


_OUTSIDE.def_impl(_refuse)
mlir.register_lowering(_OUTSIDE, _refuse)


def is_traced(tree: Tree) -> bool:
    """Whether any of these arrays stands for a value that is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def outside(function: Callable[[Tree], Tree], arguments: Tree, like: Tree) -> Tree:
    """`function(arguments)` on real arrays: now, or between two segments of every step.

    Args:
        function: Gets arrays that are shaped as `arguments`.
        arguments: If any is traced, the call is recorded.
        like: Has the shapes and types of the result.
    """
    if not is_traced(arguments):
        return function(arguments)
    leaves, given = jax.tree.flatten(jax.lax.stop_gradient(arguments))
    shapes, returned = jax.tree.flatten(like)

    def run(*values: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(given.unflatten(values)))

    return returned.unflatten(record(lambda _: run, leaves, shapes))


def has_outside(traced: core.ClosedJaxpr) -> bool:
    return any(map(goes_outside, traced.jaxpr.eqns))


def goes_outside(equation: core.JaxprEqn) -> bool:
    inner = called(equation)
    return has_outside(inner) if inner else equation.primitive is _OUTSIDE


def called(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The function that an equation only calls."""
    if equation.primitive.name in ("jit", "pjit"):
        return equation.params["jaxpr"]
    is_custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return equation.params["call_jaxpr"] if is_custom else None


def flattened(
    traced: core.ClosedJaxpr, wanted: Callable[[core.ClosedJaxpr], bool]
) -> core.ClosedJaxpr:
    """`traced`, with the equations of `wanted` functions in the place of their calls."""
    if not any((inner := called(e)) and wanted(inner) for e in traced.jaxpr.eqns):
        return traced

    def evaluate(closed: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [values[atom] if isinstance(atom, core.Var) else atom.val for atom in atoms]

        for equation in jaxpr.eqns:
            if (inner := called(equation)) and wanted(inner):
                results = evaluate(inner, *read(equation.invars))
            else:
                results = run_equation(jaxpr, equation, read(variables_among(equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    return jax.make_jaxpr(functools.partial(evaluate, traced))(*traced.in_avals)


def run_equation(whole: core.Jaxpr, equation: core.JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """`values` are those of its inputs, without the literals."""
    inputs = dict(zip(variables_among(equation.invars), values, strict=True))
    part = _part_of(whole, [equation], list(inputs), equation.outvars)
    return jax.core.eval_jaxpr(part, [], *inputs.values())


def _part_of(
    whole: core.Jaxpr, equations: list[core.JaxprEqn], inputs: list[Any], outputs: Sequence[Any]
) -> core.Jaxpr:
    names = whole.debug_info.with_unknown_names()
    return whole.replace(
        constvars=[], invars=inputs, outvars=list(outputs), eqns=equations, debug_info=names
    )


def branch_on_host(
    taken: Callable[[], bool], traced: core.ClosedJaxpr, otherwise: Sequence[jax.Array]
) -> list[jax.Array]:
    """The results of `traced`, which has no arguments, in the steps where `taken()` is true."""
    # A value that is passed twice could not be donated.
    operands = list({id(value): value for value in [*traced.consts, *otherwise]}.values())
    places = {id(value): place for place, value in enumerate(operands)}
    kept, count = [places[id(value)] for value in otherwise], len(traced.consts)
    jaxpr = traced.jaxpr

    def operation(spare: Sequence[bool]) -> Runner:
        program = Program(jaxpr, spare[:count])

        def run(*values: jax.Array) -> list[jax.Array]:
            if taken():
                return program(*values[:count])
            return [values[p] if spare[p] else jnp.copy(values[p]) for p in kept]

        return run

    return record(operation, operands, otherwise)


def distinct(values: Tree) -> Tree:
    """Traced results, each in a buffer of its own, since one cannot be donated twice."""
    seen: set[int] = set()

    def own(value: Any) -> Any:
        is_shared = id(value) in seen or not is_traced(value)
        seen.add(id(value))
        return jnp.copy(jnp.asarray(value)) if is_shared else value

    return jax.tree.map(own, values)


def record(operation: Operation, operands: Sequence[Any], like: Sequence[Any]) -> list[jax.Array]:
    """Puts an operation between two segments of the step that is being traced."""
    results = tuple(jax.core.ShapedArray(value.shape, value.dtype) for value in like)
    return _OUTSIDE.bind(*map(jnp.asarray, operands), operation=operation, results=results)


@dataclasses.dataclass
class _Stage:
    """A compiled segment, or one call of `outside`."""

    equations: list[core.JaxprEqn]
    is_outside: bool = False

    @functools.cached_property
    def made(self) -> list[core.Var]:
        return [variable for equation in self.equations for variable in equation.outvars]

    @functools.cached_property
    def inputs(self) -> list[Any]:
        if self.is_outside:
            return list(self.equations[0].invars)
        made = set(self.made)
        used = (v for equation in self.equations for v in variables_among(equation.invars))
        return list(dict.fromkeys(v for v in used if v not in made))


class Program:
    """A jaxpr, cut at its calls of `outside`. It takes the constants, then the arguments.

    Args:
        jaxpr: The trace.
        donated: For each input, whether its buffer may be written over.
    """

    def __init__(self, jaxpr: core.Jaxpr, donated: Sequence[bool]) -> None:
        self._inputs, self._outputs = [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars
        stages = _cut(jaxpr)
        last_use = {v: n for n, stage in enumerate(stages) for v in variables_among(stage.inputs)}
        last_use.update(dict.fromkeys(variables_among(jaxpr.outvars), len(stages)))
        owned = {v for v, is_donated in zip(self._inputs, donated, strict=True) if is_donated}
        self._plan: list[tuple[Runner, list[Any], list[core.Var], set[core.Var]]] = []
        for number, stage in enumerate(stages):
            ending = {v for v in variables_among(stage.inputs) if last_use[v] == number}
            spare = [isinstance(v, core.Var) and v in ending and v in owned for v in stage.inputs]
            if stage.is_outside:
                outputs, run = stage.made, stage.equations[0].params["operation"](spare)
            else:
                outputs = [v for v in stage.made if last_use.get(v, number) > number]
                run = _compile(jaxpr, stage, outputs, spare)
                owned.update(outputs)
            self._plan.append((run, stage.inputs, outputs, ending))

    def segments(self) -> list[jax.stages.Traced]:
        """Those between its calls of `outside`."""
        return [
            run.trace(
                *(
                    jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type)
                    for v in inputs
                )
            )
            for run, inputs, *_ in self._plan
            if isinstance(run, jax.stages.Wrapped)
        ]

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        values = dict(zip(self._inputs, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[jax.Array]:
            return [
                values[atom] if isinstance(atom, core.Var) else jnp.array(atom.val, atom.aval.dtype)
                for atom in atoms
            ]

        for run, inputs, outputs, ending in self._plan:
            values.update(zip(outputs, run(*read(inputs)), strict=True))
            for variable in ending:
                del values[variable]
        return read(self._outputs)


def variables_among(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _cut(jaxpr: core.Jaxpr) -> list[_Stage]:
    """Segment 0, the calls that need only that, segment 1, and so on.

    The calls keep their order, by which the workers match them. Other work goes where it is first
    needed, and work that only the caller needs goes first, so that little crosses a cut.
    """
    earliest, level_of_calls = [], 0
    known_from: dict[core.Var, int] = {}
    for equation in jaxpr.eqns:
        level = max((known_from.get(v, 0) for v in variables_among(equation.invars)), default=0)
        if is_call := equation.primitive is _OUTSIDE:
            level = level_of_calls = max(level, level_of_calls)
        earliest.append(level)
        known_from.update(dict.fromkeys(equation.outvars, level + is_call))

    returned = set(variables_among(jaxpr.outvars))
    needed_at: dict[core.Var, int] = {}
    placed: dict[tuple[int, bool], list[core.JaxprEqn]] = collections.defaultdict(list)
    for equation, level in zip(reversed(jaxpr.eqns), reversed(earliest), strict=True):
        uses = [needed_at[v] for v in equation.outvars if v in needed_at]
        if not (is_call := equation.primitive is _OUTSIDE):
            if not (uses or equation.effects or returned.intersection(equation.outvars)):
                continue
            level = min(uses, default=level)
        placed[level, is_call].append(equation)
        for variable in variables_among(equation.invars):
            needed_at[variable] = min(level, needed_at.get(variable, level))

    stages = []
    for (_, is_call), backwards in sorted(placed.items(), key=lambda item: item[0]):
        equations = backwards[::-1]
        stages += [_Stage([e], True) for e in equations] if is_call else [_Stage(equations)]
    return stages


def _compile(
    whole: core.Jaxpr, stage: _Stage, outputs: list[core.Var], spare: Sequence[bool]
) -> Runner:
    part = _part_of(whole, stage.equations, stage.inputs, outputs)
    # JAX warns of a donated buffer that no result can take over.
    room = collections.Counter((v.aval.shape, v.aval.dtype) for v in outputs)
    donated = []
    for place, variable in enumerate(stage.inputs):
        if spare[place] and room[kind := (variable.aval.shape, variable.aval.dtype)] > 0:
            room[kind] -= 1
            donated.append(place)

    def segment(*values: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(part, [], *values)

    return jax.jit(segment, donate_argnums=donated)


def signature_of(tree: Tree) -> Hashable:
    """Equal for arguments that one trace can take."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((jnp.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)


def staged(
    function: Callable[..., Tree],
    *,
    donates_first: bool = False,
    rewrite: Callable[[core.ClosedJaxpr], core.ClosedJaxpr] = lambda traced: traced,
) -> Callable[..., Tree]:
    """As `jax.jit`, for a function that calls `outside`.

    A first argument that is donated is a step's state, whose shapes never change. The result's
    `traces` are by the `signature_of` the other arguments, and its `prepared` gives the trace and
    the program for some arguments, without running it.
    """
    traces: dict[Hashable, core.ClosedJaxpr] = {}
    programs: dict[Hashable, tuple[Program, list[jax.Array], Any]] = {}

    def prepare(arguments: tuple[Tree, ...]) -> tuple[Program, list[jax.Array], Any]:
        traced, shapes = jax.make_jaxpr(
            lambda *given: distinct(function(*given)), return_shape=True
        )(*arguments)
        traced = rewrite(flattened(traced, has_outside))
        traces[signature_of(arguments[donates_first:])] = traced
        constants = [jnp.asarray(constant) for constant in traced.consts]
        given = len(jax.tree.leaves(arguments[0])) if donates_first else 0
        donated = [False] * len(constants)
        donated += [place < given for place in range(len(traced.jaxpr.invars))]
        return Program(traced.jaxpr, donated), constants, jax.tree.structure(shapes)

    def key_of_program(arguments: tuple[Tree, ...]) -> Hashable:
        if (key := signature_of(arguments[donates_first:])) not in programs:
            programs[key] = prepare(arguments)
        return key

    def prepared(*arguments: Tree) -> tuple[core.ClosedJaxpr, Program]:
        key = key_of_program(arguments)
        return traces[key], programs[key][0]

    def call(*arguments: Tree) -> Tree:
        program, constants, structure = programs[key_of_program(arguments)]
        return structure.unflatten(program(*constants, *jax.tree.leaves(arguments)))

    vars(call).update(traces=traces, prepared=prepared)
    return call

"""Runs a `Program`, eagerly or under a trace, with room for a subclass to watch it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from nanguard._arrays.predicates import is_inexact, is_key, is_on_device, is_traced_float
from nanguard._compat import jaxprs, jits
from nanguard._program.ir import Atom, Branch, Const, Loop, Mapped, Op, Program, Var

ENDLESS = 2**31 - 1
PATIENCE = 1024

_LARGE = 1 << 16  # elements


class Tagged(NamedTuple):
    """A value, and what a subclass knows about its elements; None if there is nothing to know."""

    value: Any
    tag: Any = None


class Progress(NamedTuple):
    """A loop after `done` iterations."""

    done: Any
    carry: list[Tagged]
    stacked: list[Tagged]


class Interpreter:
    """Evaluates a program. Control flow is staged out again, so it stays compiled.

    A subclass can attach a tag to each value, and keep a pytree of fixed structure in `state`.
    Both are threaded through loops, branches and `shard_map`.

    Attributes:
        settings: A pytree that may differ between two runs of one compiled loop.
        seconds_to_compile: About how long a CPU takes to compile one operation in this way.
    """

    state: Any = None
    settings: Any = None
    seconds_to_compile = 0.002

    # For subclasses

    @property
    def kind(self) -> object:
        """Equal for interpreters that trace a loop alike, apart from `state` and `settings`."""
        return type(self)

    def constant(self, const: Const) -> Tagged:
        return Tagged(const.value)

    def primitive(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if op.is_fatal_check:  # whoever runs the program reports these
            return []
        return [Tagged(value) for value in self.compute(op, [x.value for x in inputs])]

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return op.apply(operands)

    def observe(self, var: Var, x: Tagged) -> Tagged:
        """Called with each value as it is defined."""
        return x

    def full_tag(self, x: Tagged) -> Any:
        """The tag in the form that crosses control flow: the value's shape, or always None."""
        return None

    def picked_by(self, decision: Tagged, values: list[Tagged]) -> list[Tagged]:
        """The results of a branch, given its index."""
        return values

    def halts(self, op: Loop) -> Any:
        """Whether to leave a loop before its next iteration."""
        return False

    def is_stuck(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        """Whether to leave a `while` that may never end. Asked once in `PATIENCE` iterations."""
        return False

    def unobserved(self) -> "Interpreter":
        """An interpreter that computes the same values and notes nothing, for a `while`'s test."""
        return Interpreter()

    def local_state(self) -> Any:
        """The state with which each device starts a `shard_map`."""
        return self.state

    def merge_states(self, stacked: Any) -> None:
        """Fold the devices' states, stacked on a first axis, into `state`."""

    # Evaluation

    def run(self, program: Program, inputs: Sequence[Tagged]) -> list[Tagged]:
        env = {var: self.observe(var, x) for var, x in zip(program.inputs, inputs, strict=True)}

        def read(atom: Atom) -> Tagged:
            return env[atom] if isinstance(atom, Var) else self.constant(atom)

        for op, dead in zip(program.ops, program.dead_after, strict=True):
            results = zip(op.outputs, self.step(op, [read(a) for a in op.inputs]), strict=True)
            env.update([(var, self.observe(var, x)) for var, x in results])
            for var in dead:
                del env[var]
        return [read(atom) for atom in program.outputs]

    def step(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        if isinstance(op, Loop):
            return self.loop(op, inputs)
        if isinstance(op, Branch):
            return self.branch(op, inputs)
        if isinstance(op, Mapped):
            return self.mapped(op, inputs)
        return self.primitive(op, inputs)

    def filled(self, values: Sequence[Tagged]) -> list[Tagged]:
        return [Tagged(x.value, self.full_tag(x)) for x in values]

    def with_state(self, fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
        """Make `fn`, which changes `self.state`, fit for tracing: the state goes in and out."""

        def pure(state: Any, *args: Any) -> tuple[Any, Any]:
            outer, self.state = self.state, state
            try:
                result = fn(*args)
                return self.state, result
            finally:
                self.state = outer

        return pure

    def branch(self, op: Branch, inputs: list[Tagged]) -> list[Tagged]:
        index, *operands = inputs
        if len(op.branches) == 1:
            return self.picked_by(index, self.run(op.branches[0], operands))
        arms = [functools.partial(self.arm, op, i, operands) for i in range(len(op.branches))]
        pure = list(map(self.with_state, arms))
        if platforms := op.params.get("branches_platforms"):  # only one of them can be compiled
            pairs = zip(pure, platforms, strict=True)
            by_name = {name: arm for arm, names in pairs for name in names or ["default"]}
            self.state, results = lax.platform_dependent(self.state, **by_name)
        else:
            self.state, results = lax.switch(index.value, pure, self.state)
        return self.picked_by(index, results)

    def arm(self, op: Branch, index: int, operands: list[Tagged]) -> list[Tagged]:
        return self.filled(self.run(op.branches[index], operands))

    def mapped(self, op: Mapped, inputs: list[Tagged]) -> list[Tagged]:
        return self.map_over_devices(op, inputs, lambda xs: (self.run(op.body, xs), ()))[0]

    def map_over_devices(
        self, op: Mapped, inputs: list[Tagged], body: Callable[[list[Tagged]], tuple[Any, Any]]
    ) -> tuple[list[Tagged], Any]:
        """Run `body`, which returns `op`'s results and extras; these come stacked by device."""
        axes = jaxprs.manual_axes(op.eqn)

        def on_device(*local: Tagged) -> tuple[Any, Any]:
            state, (results, extras) = self.with_state(body)(self.local_state(), list(local))
            return tuple(results), jax.tree.map(lambda x: jnp.asarray(x)[None], (state, extras))

        with op.eqn.ctx.manager:
            results, (states, extras) = jax.shard_map(
                on_device,
                mesh=op.params["mesh"],
                axis_names=frozenset(axes),
                in_specs=tuple(op.in_specs),
                out_specs=(tuple(op.out_specs), jax.P(axes)),
                check_vma=False,
            )(*(self.filled([x])[0] if x.tag is not None else x for x in inputs))
        self.merge_states(states)
        return list(results), extras

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        end = self.advance(op, inputs, self.start(op, inputs), op.length)
        return end.carry + end.stacked

    def start(self, op: Loop, inputs: list[Tagged]) -> Progress:
        carry = inputs[op.test_consts + op.body_consts :][: op.carried]
        stacked = [Tagged(self.room_for(var.aval, inputs)) for var in op.outputs[op.carried :]]
        return Progress(np.int32(0), self.filled(carry), self.filled(stacked))

    def room_for(self, aval: Any, neighbours: Sequence[Tagged]) -> Any:
        return _zeros(aval, neighbours)

    def goes_on(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        if op.test is None:
            return progress.done < op.length
        return self.active_lanes(op, inputs, progress).any()

    def active_lanes(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Any:
        assert op.test is not None
        operands = inputs[: op.test_consts] + progress.carry
        (answer,) = self.unobserved().run(op.test, [Tagged(x.value) for x in operands])
        return answer.value if hasattr(answer.value, "any") else np.asarray(answer.value)

    def advance(self, op: Loop, inputs: list[Tagged], progress: Progress, stop: Any) -> Progress:
        """Iterate until `stop` iterations are done, or a `while` ends."""
        if op.length == 0:
            return progress

        def unfinished(loop: tuple[Any, Progress]) -> Any:
            in_range = loop[1].done < (ENDLESS if stop is None else stop)
            if (halts := self.with_state(self.halts)(loop[0], op)[1]) is not False:
                in_range &= ~halts
            if op.test is None:
                return in_range
            goes_on = in_range & self.goes_on(op, inputs, loop[1])
            if not op.may_never_end or _talks_to_other_devices(op):
                return goes_on
            is_stuck = self.with_state(self.is_stuck)(loop[0], op, inputs, loop[1])[1]
            return goes_on & ~(is_stuck & (loop[1].done % PATIENCE == 0) & (loop[1].done > 0))

        body = self.with_state(lambda progress: self.iterate(op, inputs, progress))
        self.state, progress = lax.while_loop(
            unfinished, lambda loop: body(*loop), (self.state, progress)
        )
        return progress

    def iterate(self, op: Loop, inputs: list[Tagged], progress: Progress) -> Progress:
        consts = inputs[op.test_consts :][: op.body_consts]
        scanned = inputs[op.test_consts + op.body_consts + op.carried :]
        scanned = [x if x.tag is None else self.filled([x])[0] for x in scanned]
        position = op.position(progress.done)
        slices = jax.tree.map(lambda x: row_of(x, position), scanned)
        results = self.filled(self.run(op.body, consts + progress.carry + slices))
        carry = results[: op.carried]
        if op.has_lanes:
            lanes = self.active_lanes(op, inputs, progress)
            carry = jax.tree.map(functools.partial(_by_lane, lanes), carry, progress.carry)
        stacked = jax.tree.map(
            functools.partial(_with_row, position),
            progress.stacked,
            results[op.carried :],
        )
        return Progress(progress.done + 1, carry, stacked)


def evaluate(program: Program, values: Sequence[Any]) -> list[Any]:
    """Under `jit` or `vmap`, and under `grad` if the program was built `for_derivatives`."""
    if any(op.site.has_own_rule for op in program.walk()):
        values = [_not_differentiated(x) if is_traced_float(x) else x for x in values]
    return [x.value for x in _Evaluator().run(program, [Tagged(value) for value in values])]


class _Evaluator(Interpreter):
    """A scan stays a scan, which has a reverse derivative."""

    def loop(self, op: Loop, inputs: list[Tagged]) -> list[Tagged]:
        if op.length is None:
            return super().loop(op, inputs)
        consts, rest = inputs[: op.body_consts], inputs[op.body_consts :]

        def body(carry: list[Tagged], rows: list[Tagged]) -> tuple[list[Tagged], list[Tagged]]:
            results = self.run(op.body, consts + carry + rows)
            return results[: op.carried], results[op.carried :]

        with op.eqn.ctx.manager:
            carry, stacked = lax.scan(
                body, rest[: op.carried], rest[op.carried :], op.length, op.reverse
            )
        return carry + stacked


@jax.custom_jvp
def _not_differentiated(x: Any) -> Any:
    return x


@_not_differentiated.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError("This program has lost its custom derivatives. Use `build.for_derivatives`.")


def _zeros(aval: Any, neighbours: Sequence[Tagged]) -> Any:
    """Room for a loop's stacked result. A large one is spread over its neighbours' devices.

    Under automatic sharding its type does not say how, and one device could not hold it all.
    """
    shardings = (x.value.sharding for x in neighbours if is_on_device(x.value))
    meshes = (x.mesh for x in shardings if isinstance(x, jax.NamedSharding))
    mesh = next((x for x in meshes if x.are_all_axes_auto), None)
    if mesh is not None and aval.size >= _LARGE and jits.is_top_level() and is_inexact(aval):
        for axis in (axis for axis in range(1, aval.ndim) if aval.shape[axis] % mesh.size == 0):
            spread = jax.NamedSharding(mesh, jax.P(*[None] * axis, mesh.axis_names))
            return jnp.zeros(aval.shape, aval.dtype, device=spread)
    with jaxprs.on_mesh_of(aval):
        zeros = jnp.zeros(aval.shape, aval.dtype) if is_key(aval) else ad.zeros_like_aval(aval)
    is_offloaded = aval.memory_space == jax.memory.Space.Host
    return jax.device_put(zeros, aval.memory_space) if is_offloaded else zeros


def row_of(rows: Any, position: Any) -> Any:
    if type(rows) is np.ndarray and not isinstance(position, jax.Array):
        return rows[position, ...]
    with jaxprs.on_mesh_of(rows):
        return lax.dynamic_index_in_dim(rows, jaxprs.for_this_mesh(position), 0, False)


def _with_row(position: Any, rows: Any, row: Any) -> Any:
    if type(rows) is np.ndarray and not isinstance(position, jax.Array):
        rows = rows if rows.flags.writeable else rows.copy()
        rows[position] = row
        return rows
    with jaxprs.on_mesh_of(rows):
        update = _update_in_place if jits.is_top_level() else lax.dynamic_update_index_in_dim
        return update(rows, row, jaxprs.for_this_mesh(position), 0)


_update_in_place = jits.plain_jit(
    lax.dynamic_update_index_in_dim, static_argnums=3, donate_argnums=0
)


def _talks_to_other_devices(op: Loop) -> bool:
    """A device that left such a loop alone would hang the rest."""
    return any(inner.is_collective for program in op.programs for inner in program.walk())


def _by_lane(lanes: Any, new: Any, old: Any) -> Any:
    if not any(isinstance(x, jax.Array) for x in (lanes, new, old)):
        return np.where(lanes.reshape(lanes.shape + (1,) * (new.ndim - lanes.ndim)), new, old)
    return lax.select(lax.broadcast_in_dim(lanes, new.shape, range(lanes.ndim)), new, old)

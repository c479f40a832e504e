"""Builds a `Program` from a jaxpr, inlining every call."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from nanguard._compat import jaxprs, jits, platforms
from nanguard._errors import CannotReplay
from nanguard._frameworks import equinox
from nanguard._program import idioms, phases
from nanguard._program.ir import (
    Atom,
    Branch,
    Const,
    Loop,
    Mapped,
    Op,
    Program,
    Var,
    is_check,
    is_fatal_check,
    unchanged,
)
from nanguard._program.source_lines import Site
from nanguard._trouble import Contained

# The parameter in which each call-like primitive keeps the jaxpr that it runs.
_CALLEES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "xla_metadata_call": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
}
# These matter to the compiler or to a transformation, so only a replay opens them.
_REPLAY_CALLEES = {
    "compute_on": "jaxpr",
    "cudnn_fusion": "jaxpr",
    "custom_partitioning": "call",
    "fused_call": "jaxpr",
    "linear_call": "callee",
}
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "linear_call")
_OUTSIDE_EFFECTS = {"debug_callback", "debug_print", "io_callback", "inspect_sharding", "check"}

_TYPED_COLLECTIVES = ("pvary", "psum_invariant")


def for_execution(jaxpr: Any) -> Program:
    """A program that does all that the jaxpr does: effects, shardings and rematerialisation."""
    return _finish(_Builder(replay=False).program(jaxpr, Site()))


def for_replay(jaxpr: Any, *, compiled: bool) -> Program:
    """A program with the jaxpr's values and no effects. Whatever can be opened is.

    `compiled` says whether the run being replayed went through XLA as a whole.
    """
    program = _finish(_Builder(replay=True, compiled=compiled).program(jaxpr, Site()))
    idioms.mark(program)
    return program


def for_derivatives(jaxpr: Any) -> Program:
    """As `for_replay`, but a function with a derivative rule of its own stays one operation."""
    return _finish(_Builder(replay=True, keeps_rules=True).program(jaxpr, Site()))


def acts_outside(eqn: JaxprEqn) -> bool:
    """Whether the equation prints, logs or calls back."""
    return eqn.primitive.name in _OUTSIDE_EFFECTS or (is_check(eqn) and not is_fatal_check(eqn))


def _finish(program: Program) -> Program:
    phases.mark_backward(program)
    return program


@dataclasses.dataclass
class _Builder:
    """Turns a jaxpr into a `Program`. For a `replay`, prints and callbacks are left out.

    Attributes:
        is_local: Whether this is inside a `shard_map` over one device, which a replay leaves out.
    """

    replay: bool
    compiled: bool = False
    keeps_rules: bool = False
    is_local: bool = False
    booleans: dict[Atom, Atom] = dataclasses.field(default_factory=dict)  # by their float cast

    def program(self, jaxpr: Any, site: Site) -> Program:
        inputs = list(map(self.variable, jaxprs.jaxpr_parts(jaxpr)[0].invars))
        ops: list[Op] = []
        return Program(inputs, ops, self.inline(jaxpr, inputs, site, ops))

    def variable(self, var: Any) -> Var:
        aval = self.type_of(var)
        is_moved = self.replay and _is_on_host(var)
        return Var(aval.update(memory_space=jax.memory.Space.Device) if is_moved else aval)

    def constant(self, var: Any, value: Any, reader: Site) -> Const:
        if self.is_local and not isinstance(value, jax.Array):  # a literal knows its mesh too
            value = np.asarray(value, var.aval.dtype)
        return Const(self.type_of(var), value, reader)

    def type_of(self, var: Any) -> Any:
        return jaxprs.without_mesh(var.aval) if self.is_local else var.aval

    def inline(self, closed: Any, inputs: Sequence[Atom], site: Site, ops: list[Op]) -> list[Atom]:
        jaxpr, consts = jaxprs.jaxpr_parts(closed)
        atoms: dict[Any, Atom] = dict(zip(jaxpr.invars, inputs, strict=True))
        unread = dict(zip(jaxpr.constvars, consts, strict=True))

        def read(var: Any, reader: Site) -> Atom:
            if isinstance(var, Literal):
                return self.constant(var, var.val, reader)
            if var in unread:
                atoms[var] = self.constant(var, unread.pop(var), reader)
            if var not in atoms:
                raise CannotReplay("the step uses the result of an io_callback, which cannot rerun")
            return atoms[var]

        for eqn in jaxpr.eqns:
            if not (self.replay and acts_outside(eqn)):
                own = site.enter(eqn)
                results = self.equation(eqn, [read(var, own) for var in eqn.invars], own, ops)
                atoms.update(zip(eqn.outvars, results, strict=True))
        return [read(var, site) for var in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, inputs: list[Atom], site: Site, ops: list[Op]) -> list[Atom]:
        name, params = eqn.primitive.name, eqn.params
        if name in _WITH_RULES and self.keeps_rules:
            ops.append(op := self.operation(eqn, inputs, site))
            return list(op.outputs)
        if name in _WITH_RULES:
            site = dataclasses.replace(site, has_own_rule=True)
        if self.replay and name == "shard_map" and _has_one_device(eqn):
            return dataclasses.replace(self, is_local=True).inline(
                params["jaxpr"], inputs, site, ops
            )
        if self.is_local and (alone := jaxprs.collective_on_one_device(eqn)):
            return self.inline(alone, inputs, site, ops)
        if _CALLEES.get(name) in params:
            return self.call(eqn, inputs, site, ops)
        if self.replay and name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, operands, site, ops)
        if self.replay and name == "pallas_call" and (kernel := _as_plain_jax(eqn)):
            return self.opened(eqn, inputs, site, ops, *kernel)
        if self.replay and name == "cond" and _raises(params["branches"][-1]):
            return self.disarmed(eqn, inputs, site, ops)
        if self.replay and name == "device_put" and all(map(_is_on_host, eqn.outvars)):
            return inputs  # tags are arrays on the device, so their values stay there too
        if self.replay and _REPLAY_CALLEES.get(name) in params:
            return self.opened(eqn, inputs, site, ops, params[_REPLAY_CALLEES[name]])
        if self.replay and not is_check(eqn) and (jaxpr := jaxprs.implementation(eqn)):
            return self.opened(eqn, inputs, site, ops, jaxpr)
        op = self.operation(eqn, inputs, site)
        if self.compiled:
            self.keep_casts_with_products(op)
        ops.append(op)
        return list(op.outputs)

    def operation(self, eqn: JaxprEqn, inputs: list[Atom], site: Site) -> Op:
        eqn = jaxprs.on_one_device(eqn) if self.is_local else eqn
        outputs = [self.variable(var) for var in eqn.outvars]
        common: dict[str, Any] = {"eqn": eqn, "inputs": inputs, "outputs": outputs, "site": site}
        params = eqn.params
        match eqn.primitive.name:
            case "scan":
                consts, carried = jaxprs.scan_arity(eqn)
                return Loop(
                    **common,
                    body=self.program(params["jaxpr"], site),
                    body_consts=consts,
                    carried=carried,
                    length=params["length"],
                    reverse=params["reverse"],
                )
            case "while":
                return Loop(
                    **common,
                    test=self.program(params["cond_jaxpr"], site),
                    body=self.program(params["body_jaxpr"], site),
                    test_consts=params["cond_nconsts"],
                    body_consts=params["body_nconsts"],
                    carried=len(outputs),
                )
            case "cond" if self.replay and "branches_platforms" in params:
                return Branch(**common, branches=[self.program(_branch_that_ran(params), site)])
            case "cond":
                branches = [self.program(branch, site) for branch in params["branches"]]
                return Branch(**common, branches=branches)
            case "shard_map":
                specs = {name: params[name] for name in ("in_specs", "out_specs")}
                return Mapped(**common, **specs, body=self.program(params["jaxpr"], site))
        return Op(
            **common, substitute=_untyped if eqn.primitive.name in _TYPED_COLLECTIVES else None
        )

    def call(self, eqn: JaxprEqn, inputs: list[Atom], site: Site, ops: list[Op]) -> list[Atom]:
        params = eqn.params

        def through(function: Any, atoms: list[Atom]) -> list[Atom]:
            outputs = [Var(atom.aval) for atom in atoms]
            ops.append(Op(eqn=eqn, inputs=atoms, outputs=outputs, site=site, substitute=function))
            return list(outputs)

        if not self.replay and params.get("differentiated") and params.get("prevent_cse"):
            inputs = through(_barrier, inputs)  # or XLA would undo `jax.checkpoint`
        if not self.replay and _any_named(params.get("in_shardings", ())):
            inputs = through(lambda _, xs: _constrain(xs, params["in_shardings"]), inputs)
        results = self.inline(params[_CALLEES[eqn.primitive.name]], inputs, site, ops)
        if not self.replay and _any_named(params.get("out_shardings", ())):
            results = through(lambda _, xs: _constrain(xs, params["out_shardings"]), results)
        return results

    def opened(
        self,
        eqn: JaxprEqn,
        inputs: list[Atom],
        site: Site,
        ops: list[Op],
        jaxpr: Any,
        grid: tuple[Any, ...] | None = None,
    ) -> list[Atom]:
        """Write out the jaxpr that a primitive stands for. Boundaries still see one operation."""
        first = len(ops)
        results = self.inline(jaxpr, inputs, site, ops)
        for op in ops[first:]:
            op.in_kernel = True
            if isinstance(op, Loop) and grid is not None:
                op.grid = grid
        eqn = jaxprs.on_one_device(eqn) if self.is_local else eqn
        outputs = [Var(self.type_of(var)) for var in eqn.outvars]
        ops.append(Op(eqn=eqn, inputs=results, outputs=outputs, site=site, substitute=unchanged))
        return list(outputs)

    def disarmed(self, eqn: JaxprEqn, inputs: list[Atom], site: Site, ops: list[Op]) -> list[Atom]:
        """`equinox.error_if` passes its values on, and an alarm shows what decided its test."""
        alarm = jax.make_jaxpr(lambda i: lax.select_n(i, 0.0, math.nan))(inputs[0].aval)
        self.inline(alarm, inputs[:1], site, ops)
        ops[-1].is_alarm = ops[-1].in_kernel = True
        return self.inline(eqn.params["branches"][0], inputs[1:], site, ops)

    def keep_casts_with_products(self, op: Op) -> None:
        """XLA turns `x * mask` into a select, dropping NaN; let it see the same pair in replay."""
        if op.name == "convert_element_type" and op.inputs[0].aval.dtype == bool:
            self.booleans[op.outputs[0]] = op.inputs[0]
        elif op.name == "mul" and sum(atom in self.booleans for atom in op.inputs) == 1:
            op.inputs = [self.booleans.get(atom, atom) for atom in op.inputs]
            op.substitute = _cast_and_multiply


def _has_one_device(shard_map: JaxprEqn) -> bool:
    """As `pmap` has on a machine with one. Its body is then ordinary code, and can run op by op."""
    mesh = shard_map.params["mesh"]
    return bool(mesh.size == 1 and mesh.are_all_axes_auto)


def _raises(branch: Any) -> bool:
    return any(map(equinox.is_raising_callback, jaxprs.jaxpr_parts(branch)[0].eqns))


def _is_on_host(var: Any) -> bool:
    return getattr(var.aval, "memory_space", None) == jax.memory.Space.Host


def _as_plain_jax(kernel: JaxprEqn) -> tuple[Any, tuple[Any, ...]] | None:
    """None if it uses what only its hardware has, such as a TPU's random bits. It stays opaque."""
    with Contained("cannot look inside a Pallas kernel", expected=Exception):
        jaxpr, grid = jaxprs.pallas_as_loop(kernel)
        jits.plain_jit(jaxpr_as_fun(jaxpr)).lower(*jaxpr.in_avals)
        return jaxpr, grid
    return None


def _untyped(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """An opened `shard_map` is traced again without types for what varies between devices."""
    if jaxprs.types_what_varies():
        return jaxprs.bind(eqn, operands)
    return list(
        operands if eqn.primitive.name == "pvary" else lax.psum(operands, eqn.params["axes"])
    )


def _cast_and_multiply(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    dtype = next((x.dtype for x in map(jax.typeof, operands) if x.dtype != bool), bool)
    return jaxprs.bind(eqn, [lax.convert_element_type(x, dtype) for x in operands])


def _branch_that_ran(params: dict[str, Any]) -> Any:
    pairs = zip(params["branches"], params["branches_platforms"], strict=True)
    return next(branch for branch, on in pairs if on is None or platforms.of_step() in on)


def _barrier(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    arrays = {i: x for i, x in enumerate(operands) if not isinstance(x, jax.Ref)}
    arrays = lax.optimization_barrier(arrays)
    return [arrays.get(i, x) for i, x in enumerate(operands)]


def _any_named(shardings: Sequence[Any]) -> bool:
    return any(isinstance(sharding, jax.NamedSharding) for sharding in shardings)


def _constrain(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    return [
        lax.with_sharding_constraint(x, s) if _any_named([s]) and s.mesh.are_all_axes_auto else x
        for x, s in zip(values, shardings, strict=True)
    ]

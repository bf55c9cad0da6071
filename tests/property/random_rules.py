"""Generates a random valid optimizer, and parameter shapes for it, from a seed.

Values stay near 1 and conditions are far from their thresholds, so that backends that round
differently still agree.
"""

import random

# The shapes that a value can have, for a parameter of two or more axes. All broadcast to "full".
SHAPE_KINDS = ("scalar", "full", "row", "column")
REDUCED_AXES = {"row": -1, "column": 0}

UNARY_TEMPLATES = (
    "tanh({})", "sin({})", "cos({})", "erf({})", "-({})", "abs({})", "sqrt(1 + ({})^2)",
    "rsqrt(1 + abs({}))", "exp(-abs({}))", "expm1(tanh({}))", "log(2 + sin({}))",
    "log1p(abs({}))", "erfinv(tanh({}) / 2)", "clamp({}, -0.7, 1.1)", "(1.5 + cos({}))^0.3",
    "tanh({})^3", "(2 + sin({}))^-2", "(4.1 + tanh({})) % 3", "floor(1.5 + tanh({}) / 3)",
    "ceil(sin({}) / 3 - 0.5)", "round(2 + cos({}) / 3)", "sign(cos({}) - 2)", "isfinite({})",
)  # fmt: skip
BINARY_TEMPLATES = (
    "({} + {}) / 2", "({} - {}) / 2", "tanh({}) * ({})", "({}) / (2 + cos({}))", "min({}, {})",
    "max({}, {})", "lerp({}, {}, 0.25)", "atan2({}, 2 + sin({}))", "(2 + sin({}))^tanh({})",
)  # fmt: skip
SCALAR_LEAVES = (
    "0",
    "1",
    "0.5",
    "-2",
    "a",
    "b",
    "(1 - a^step)",
    "(step / 4)",
    "(1 / size)",
    "(ndim / 4)",
    "loss",
)
# Conditions read only `grad` and `loss`, which are inputs, so every backend compares the same bits.
SCALAR_CONDITIONS = (
    "step % 2 == 0", "step > 2", "step == 1", "loss > 0", "amax(raw_grad) > 0.9", "flag",
    "size > 40", "not step % 3 and loss < 0.5", "step in [2, 3] or not flag",
    "global_max(raw_grad) > 0.5",
)  # fmt: skip
TENSOR_CONDITIONS = (
    "raw_grad > 0",
    "-0.5 < raw_grad < 0.3",
    "not raw_grad > 0.2 or step == 2",
    "uniform() < 0.5",
)

# Each maps a full-shape tensor to another. The first group is valid for every rank.
ANY_RANK_TEMPLATES = (
    "reshape(tanh(reshape({}, -1)), shape(param))", "horner({}, [0.5, -0.25, b])",
    "swap_halves({})", "normal(key = step / 2) / 3 + {}", "full(a, shape(param)) * {}",
)  # fmt: skip
AXIS_TEMPLATES = (
    "{}[::-1]", "roll({})", "sort({}, 0)", "shift({})", "select_row({}, step)",
    "take({}, argsort(raw_grad, -1), -1)", "mean({}, axis = [0, -1]) + grad",
    "swap_axes(sort(swap_axes({}, 0, -1), -1), 0, -1)", "batched_gram({})",
    "uniform(shape(mean(grad, axis = 0)), key = -step) * {}",
)  # fmt: skip
SUBSCRIPTS = (
    "0", "-1", ":2", "::2", "..., -1", "::-1, :1", "step % length(param, 0)",
    "..., -1 - step % length(param, -1)", "0, min(step, length(param, 1)) - 1",
    # Not provably an integer, so it is checked at run time.
    "floor(3 * loss) % length(param, 0)",
)  # fmt: skip


class RuleGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.uses_axes = self.random.random() < 0.6
        self.uses_matrices = self.uses_axes and self.random.random() < 0.5
        self.shape_kinds = SHAPE_KINDS if self.uses_axes else SHAPE_KINDS[:2]
        self.variables = {"param": "full", "grad": "full", "hessian": "full"}
        self.is_under_mask = False
        self.uses_parts = seed % 8 in (1, 5, 7)
        """Whether the rule may have slices, reshapes, lists and global state."""

    def generate_expression(self, shape_kind, depth):
        choose, sample = self.random.choice, self.random.random()
        if depth == 0 or sample < 0.1:
            return self.generate_leaf(shape_kind)
        if sample < 0.3:
            return choose(UNARY_TEMPLATES).format(self.generate_expression(shape_kind, depth - 1))
        if sample < 0.6:
            return choose(BINARY_TEMPLATES).format(*self.generate_operands(shape_kind, depth - 1))
        if sample < 0.72:
            test = choose(SCALAR_CONDITIONS + TENSOR_CONDITIONS * (shape_kind == "full"))
            was_under_mask = self.is_under_mask
            self.is_under_mask |= test in TENSOR_CONDITIONS
            then_value, else_value = self.generate_operands(shape_kind, depth - 1)
            self.is_under_mask = was_under_mask
            leaf = self.generate_leaf(shape_kind)
            return f"(({then_value} if {test} else {else_value}) + 0 * {leaf})"
        return self.generate_call(shape_kind, f"({self.generate_expression('full', depth - 1)})")

    def generate_operands(self, shape_kind, depth):
        other_kind = self.random.choice(
            self.shape_kinds if shape_kind == "full" else ("scalar", shape_kind)
        )
        operands = [
            f"({self.generate_expression(kind, depth)})" for kind in (shape_kind, other_kind)
        ]
        self.random.shuffle(operands)
        return operands

    def generate_leaf(self, shape_kind):
        names = [name for name, kind in self.variables.items() if kind == shape_kind]
        if shape_kind == "scalar":
            return self.random.choice([*SCALAR_LEAVES, *names])
        return (
            self.random.choice(names) if names else f"mean(grad, axis = {REDUCED_AXES[shape_kind]})"
        )

    def generate_call(self, shape_kind, operand):
        choose = self.random.choice
        if self.uses_parts and self.random.random() < 0.5:
            return f"({choose(self.list_part_templates(shape_kind)).format(operand)})"
        if shape_kind == "scalar":
            return choose(["mean({})", "amax({})", "amin({})", "rms({})", "(norm({}) / sqrt(size))",
                           "(sum({}) / size)", "global_max({})", "(global_sum({}) / 9000)",
                           "(global_norm({}) / 99)"]).format(operand)  # fmt: skip
        if shape_kind != "full":
            reduction = choose(["mean", "amax", "amin", "rms"])
            return f"{reduction}({operand}, axis = {REDUCED_AXES[shape_kind]})"
        options = ["normal() / 3 + {}", "uniform() * {}", "piecewise({})"]
        if not self.is_under_mask:
            options += ["smooth({}, 0.5)", "(smooth({}) if step > 1 else grad)"]
        if self.uses_axes:
            options += ["mean(tanh({}), axis = -2) + grad", "sort_rank(raw_grad, -1) / size + {}"]
        if self.uses_matrices:
            options += ["gram({})", "as_param(tanh(as_matrix({}).T).T)", "factored({})"]
        return f"({choose(options).format(operand)})"

    def list_part_templates(self, shape_kind):
        if shape_kind == "scalar":
            templates = ["quantile({}, b)", "quantile({}, 1 / step)", "reshape({}, -1)[-1]"]
            return templates + ["global_average({})"] * (not self.is_under_mask)
        if shape_kind != "full":
            axis = REDUCED_AXES[shape_kind]
            return [f"quantile({{}}, a, {axis})", "{}[..., -1:]" if axis else "{}[:1]"]
        templates = [*ANY_RANK_TEMPLATES, *AXIS_TEMPLATES * self.uses_axes]
        return templates + ["delay({})", "delay({}, 2)"] * (not self.is_under_mask)

    def generate_part_assignment(self):
        name, source = (
            self.random.choice([x for x, kind in self.variables.items() if kind == "full"])
            for _ in range(2)
        )
        subscript = self.random.choice(SUBSCRIPTS)
        value = self.random.choice([f"tanh({source}[{subscript}])", self.generate_leaf("scalar")])
        operator = self.random.choice(["=", "-= 0.5 *"])
        return f"{name.replace('hessian', 'param')}[{subscript}] {operator} {value}"

    def generate_block(self, count, depth):
        lines = []
        for _ in range(count):
            sample = self.random.random()
            if sample < 0.25 and depth:
                lines += self.generate_branch(depth)
            elif sample < 0.3 and depth:
                loop = "for _ in range(2):" if self.uses_parts else "repeat 2:"
                lines += [loop, *indent_lines(self.generate_block(1, 0))]
            elif sample < 0.36 and not self.is_under_mask:
                lines.append("descend(a / 4)")
            elif sample < 0.6 and self.uses_parts and self.uses_axes:
                lines.append(self.generate_part_assignment())
            else:
                name = self.random.choice([key for key in self.variables if key != "hessian"])
                lines.append(f"{name} = {self.generate_expression(self.variables[name], 2)}")
        return lines

    def generate_branch(self, depth):
        if self.random.random() < 0.25:
            # Only full-shape tensors can be assigned under an elementwise condition.
            was_under_mask, self.is_under_mask = self.is_under_mask, True
            name = self.random.choice(["param", "grad"])
            lines = [
                f"if {self.random.choice(TENSOR_CONDITIONS)}:",
                f"    {name} = {self.generate_expression('full', 2)}",
            ]
            self.is_under_mask = was_under_mask
            return lines
        lines = [
            f"if {self.random.choice(SCALAR_CONDITIONS)}:",
            *indent_lines(self.generate_block(2, depth - 1)),
        ]
        if depth == 2 and self.random.random() < 0.2:
            lines.append("    return")
        if self.random.random() < 0.5:
            lines += ["else:", *indent_lines(self.generate_block(1, depth - 1))]
        return lines

    def generate_rule(self):
        lines = ["input loss", "input hessian like param", "raw_grad = grad"]
        for index in range(self.random.randint(1, 4)):
            shape_kind = self.random.choice(self.shape_kinds)
            initial_value = self.random.choice(["0.5", None]) if shape_kind == "scalar" else None
            lines.append(
                f"state s{index} = {initial_value or self.generate_expression(shape_kind, 1)}"
            )
            self.variables[f"s{index}"] = shape_kind
        lines += self.generate_block(self.random.randint(2, 5), 2)
        states = " + ".join(name for name in self.variables if name.startswith("s"))
        lines.append(f"param -= tanh({self.generate_expression('full', 2)} + {states}) / 4")
        header = "optimizer rule(a = 0.75, b = 0.3, flag = true):"
        return HELPERS + "\n".join([header, *indent_lines(lines)]) + "\n"

    def generate_shapes(self):
        lengths = [1, 2, 3, 7, 8, 9, 31, 33, 65, 129]
        shapes = []
        for _ in range(3):
            rank = self.random.randint(2 if self.uses_axes else 0, 3)
            shapes.append(
                tuple(self.random.choice(lengths[: 16 // max(rank, 1)]) for _ in range(rank))
            )
        return [*shapes, shapes[0]]


def indent_lines(lines):
    return [f"    {line}" for line in lines]


HELPERS = """
transform smooth(x, rate = 0.25):
    state average = x
    average = lerp(average, x, rate)
    return average / (1 - 0.1^step)

optimizer descend(lr):
    state previous = 0
    param -= lr * tanh(grad - previous) / step
    previous = grad

def piecewise(x):
    if x > 0:
        return tanh(x)
    return x / (1 - x)

def gram(x):
    m = tanh(as_matrix(x))
    return as_param(m @ m.T @ m) / size

def factored(x):
    m = tanh(as_matrix(x))
    square = m @ m.T / size + 2 * eye(rows(m))
    w, q = eigh(square)
    u, s, vt = svd(m)
    _, r = qr(square)
    return as_param((q / w) @ q.T @ r @ ((u * s) @ vt)) / 2

transform delay(x, window = 3):
    state history = full(0.5, window, size)
    state count = 0
    oldest = history[count % window]
    if step != 2:
        history[count % window] = reshape(x, -1)
        count += 1
    return as_param(oldest + mean(history, axis = 0)[0]) / 2

transform global_average(x):
    global state average = 0.5
    average = lerp(average, global_mean(x), 0.5)
    return average

def horner(x, coefficients):
    result, power = 0, tanh(x)
    for coefficient in coefficients:
        result = result * power + coefficient
    return result

def swap_halves(x):
    if size % 2:
        return x
    return reshape(reshape(x, 2, -1)[::-1], shape(x))

def roll(x):
    if length(x, -1) == 1:
        return x
    return concatenate([x[..., -1:], x[..., :-1]], -1)

def shift(x):
    return pad(x, 0, length(x, 0) + 1)[1:]

def select_row(x, index):
    return (x + reshape(x[index % length(x, 0)], 1, shape(x)[1:])) / 2

def batched_gram(x):
    m = tanh(x)
    return m @ m.T @ m / (length(x, -1) * length(x, -2))

"""

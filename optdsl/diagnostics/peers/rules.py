"""The optimizers, schedules and initializers of other libraries, and their standard rules."""

EQUIVALENT_CALLS: dict[str, tuple[tuple[str, str], ...]] = {
    "MLX": (
        ("SGD(lr)", "sgd(lr)"),
        ("RMSprop(lr)", "rmsprop(lr)"),
        ("Adagrad(lr)", "adagrad(lr, eps=1e-8)"),
        ("AdaDelta(lr)", "adadelta(lr)"),
        ("Adam(lr)", "adam(lr, bias_correction=False)"),
        ("AdamW(lr)", "adamw(lr, bias_correction=False)"),
        ("Adamax(lr)", "adamax(lr, bias_correction=False)"),
        ("Lion(lr)", "lion(lr, weight_decay=0)"),
        ("Adafactor()", "adafactor(eps1=1e-15)"),
        ("Muon(lr, weight_decay=0)", "muon(lr, weight_decay=0)"),
        ("clip_grad_norm(grads, max_norm)", "clipped(inner, max_norm)"),
        ("clip_grad_norm(grads, max_norm)", "clip_by_global_norm(max_norm)"),
        ("cosine_decay(init, decay_steps, end)", "cosine(init, decay_steps, end)"),
        ("exponential_decay(init, decay_rate)", "exponential(init, decay_rate)"),
        ("linear_schedule(init, end, steps)", "linear(init, end, steps)"),
        ("step_decay(init, decay_rate, step_size)", "step_decay(init, step_size, decay_rate)"),
        ("normal(mean, std)", "random_normal(mean, std)"),
        ("uniform(low, high)", "random_uniform(low, high)"),
        ("he_normal()", "he_normal(gain=1)"),
        ("he_uniform()", "he_uniform(gain=1)"),
        ("sparse(sparsity)", "sparse(sparsity, std=1)"),
    ),
    "PyTorch": (
        ("Adagrad(params, lr)", "adagrad(lr)"),
        ("Adam(params, lr)", "adam(lr)"),
        ("AdamW(params, lr)", "adamw(lr)"),
        ("Adamax(params, lr)", "adamax(lr)"),
        ("Adafactor(params, lr)", "adafactor(lr)"),
        ("Muon(params, lr)", "muon(lr)"),
        ("clip_grad_norm_(params, max_norm)", "clipped(inner, max_norm)"),
        ("clip_grad_value_(params, clip_value)", "clip_by_value(clip_value)"),
        ("StepLR(optimizer, step_size, gamma)", "step_decay(lr, step_size, gamma)"),
        ("ExponentialLR(optimizer, gamma)", "exponential(lr, gamma)"),
        (
            "LinearLR(optimizer, start_factor, end_factor, total_iters)",
            "linear(lr * start_factor, lr * end_factor, total_iters)",
        ),
        ("PolynomialLR(optimizer, total_iters, power)", "polynomial(lr, 0, total_iters, power)"),
        ("CosineAnnealingLR(optimizer, T_max, eta_min)", "cosine(lr, T_max, eta_min)"),
        (
            "CosineAnnealingWarmRestarts(optimizer, T_0, T_mult, eta_min)",
            "cosine_restarts(lr, T_0, eta_min, T_mult)",
        ),
        (
            "OneCycleLR(optimizer, max_lr, total_steps, cycle_momentum=False)",
            "one_cycle(max_lr, total_steps)",
        ),
        ("normal_(tensor, mean, std)", "random_normal(mean, std)"),
        ("uniform_(tensor, a, b)", "random_uniform(a, b)"),
        ("trunc_normal_(tensor, mean, std, a, b)", "truncated_normal(mean, std, a, b)"),
        ("eye_(tensor)", "identity()"),
        ("sparse_(tensor.T, sparsity)", "sparse(sparsity)"),
    ),
    "optax": (
        ("polyak_sgd(max_learning_rate)", "polyak(max_learning_rate)"),
        ("dadapt_adamw(lr)", "dadapt_adam(lr)"),
        ("mechanize(inner)", "mechanic(inner)"),
        ("optimistic_adam_v2(lr)", "optimistic_adam(lr)"),
        ("optimistic_gradient_descent(lr)", "optimistic_gd(lr)"),
        ("MultiSteps(inner, k)", "accumulate(inner, k)"),
        (
            "apply_if_finite(inner, max_consecutive_errors)",
            "skip_nonfinite(inner, max_consecutive_errors)",
        ),
        ("clip(max_delta)", "clip_by_value(max_delta)"),
        ("add_decayed_weights(weight_decay)", "add_weight_decay(weight_decay)"),
        ("scale_by_trust_ratio()", "trust_ratio()"),
        (
            "cosine_decay_schedule(init_value, decay_steps, alpha)",
            "cosine(init_value, decay_steps, alpha * init_value)",
        ),
        (
            "exponential_decay(init_value, transition_steps, decay_rate)",
            "exponential(init_value, decay_rate, transition_steps)",
        ),
        (
            "polynomial_schedule(init_value, end_value, power, transition_steps)",
            "polynomial(init_value, end_value, transition_steps, power)",
        ),
        (
            "warmup_constant_schedule(init_value, peak_value, warmup_steps)",
            "linear(init_value, peak_value, warmup_steps)",
        ),
        (
            "warmup_cosine_decay_schedule(init_value, peak_value, warmup_steps, decay_steps)",
            "warmup_cosine(peak_value, decay_steps, warmup_steps, start=init_value)",
        ),
    ),
}
"""Pairs of a library's call and the call of a standard rule that computes the same values.

A name that differs from its rule's only in case or underscores needs a row only if a default or
the argument order differs in some library.
"""

PYTHON_HINTS = {
    **dict.fromkeys(
        ("join_schedules", "SequentialLR"), "use `optdsl.join_schedules(schedules, boundaries)`"
    ),
    **dict.fromkeys(
        ("MultiStepLR", "piecewise_constant_schedule"),
        "use `optdsl.join_schedules(learning_rates, boundaries)`",
    ),
    "ReduceLROnPlateau": "the wrapper `reduce_on_plateau` has optax's form, which counts updates",
    "LambdaLR": "pass a function from the step to the learning rate as `lr`",
    "MultiOptimizer": "MLX's own `MultiOptimizer` accepts optdsl optimizers",
}
"""For names whose equivalent is not a rule."""

NAMES_WITHOUT_EQUIVALENT = """
    AveragedModel SWALR LRScheduler MultiplicativeLR ConstantLR ChainedScheduler ReduceLROnPlateau
    CyclicLR calculate_gain adamaxw amsgrad nadamw normalize scale_by_adamax scale_by_adan
    scale_by_radam scale_by_rss scale_by_sm3 cosine_onecycle_schedule linear_onecycle_schedule
    piecewise_interpolate_schedule skip_not_finite sgdr_schedule warmup_exponential_decay_schedule
"""
"""These are never treated as misspellings of a standard rule."""

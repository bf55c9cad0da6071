"""The emulator's exceptions.

They derive from `AssertionError` because optdsl falls back to another backend when a launch raises
`RuntimeError` or `ValueError`, which would hide a faulty kernel from the test.
"""


class EmulatorError(AssertionError):
    """A kernel or launch that Metal would reject, or whose result is undefined."""


class CompileError(EmulatorError):
    """The kernel source is outside the subset of the language that the emulator accepts."""


class LaunchError(EmulatorError):
    """The grid or the buffers are invalid for a dispatch."""


class KernelFaultError(EmulatorError):
    """The kernel had undefined behaviour at run time."""

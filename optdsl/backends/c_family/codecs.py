"""Formats the calls of the prelude functions that implement each `StorageFormat`."""

from typing import NamedTuple

from optdsl.ir.storage_format import (
    INT4_POSITIVE,
    INT4_SIGNED,
    INT4_UNSIGNED,
    INT8,
    StorageFormat,
)


class BlockCodec(NamedTuple):
    code_bits: int
    quantized_type: str
    """The C type of a value that is rounded, but not yet encoded relative to its block."""
    flags: tuple[str, ...] = ()
    """The last arguments of the family's functions: `is_signed` and `is_divisor` for int4."""


BLOCK_CODECS = {
    INT8: BlockCodec(8, "ushort"),
    INT4_SIGNED: BlockCodec(4, "uint", ("1", "0")),
    INT4_UNSIGNED: BlockCodec(4, "uint", ("0", "0")),
    INT4_POSITIVE: BlockCodec(4, "uint", ("0", "1")),
}


def format_codec_call(storage: StorageFormat, name_template: str, *arguments: str) -> str:
    """Return a call of the function `name_template`, in which `{}` is the format's family."""
    all_arguments = ", ".join([*arguments, *BLOCK_CODECS[storage].flags])
    return f"{name_template.format(storage.family)}({all_arguments})"


def format_block_pointer(storage: StorageFormat, pointer: str, offset: str) -> str:
    """Return the address of the block that has the element at `offset`."""
    return f"{pointer} + ({offset}) / {storage.block_size} * {storage.block_bytes}"


def format_element_load(storage: StorageFormat, pointer: str, offset: str) -> str:
    """Return the decoded value of one element of a quantized tensor."""
    block = f"({format_block_pointer(storage, pointer, offset)})"
    code_bits = BLOCK_CODECS[storage].code_bits
    code_bytes = storage.block_size * code_bits // 8
    code = f"{block}[({offset}) % {code_bytes}]"
    if code_bits < 8:
        shift = f"({offset}) % {storage.block_size} / {code_bytes} * {code_bits}"
        code = f"(ushort)({code} >> ({shift}) & {2**code_bits - 1})"
    header_words = (
        f"(ushort)({block}[{byte}] | {block}[{byte + 1}] << 8)"
        for byte in range(code_bytes, storage.block_bytes, 2)
    )
    bits = format_codec_call(storage, "od_from_{}", code, *header_words)
    return f"od_from_bits((uint){bits} << 16)"

"""The grammar of rule files, for lark's LALR parser."""

from pathlib import Path

GRAMMAR_PATH = Path(__file__).with_name("optdsl.lark")

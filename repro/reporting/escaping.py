"""Escape users' text for Markdown and for LaTeX without packages."""

import re
import unicodedata

from repro.verification.markup import LATEX_SYMBOLS

_GREEK_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX_SOURCES = {
    letter: rf"$\{command}$"
    for letter, command in zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK_COMMANDS.split(), strict=True
    )
} | {
    **{character: rf"\{character}" for character in "&#$"},
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "-": "-{}",  # prevents the ligature of `--`
    **LATEX_SYMBOLS,
}
# Combining grave, acute, circumflex, tilde and diaeresis.
_LATEX_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308", "`'^~\"", strict=True))


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", re.sub(r"[\r\n]+", " ", text))


def escape_latex(text: str) -> str:
    """Escape `text`. A character that pdfLaTeX does not support is written as its code point."""
    pattern = r"σ̂|-(?=-)|[^A-Za-z0-9 .,:;=+()'/-]"
    return re.sub(pattern, lambda match: _escape_character(match[0]), re.sub(r"\s", " ", text))


def _escape_character(character: str) -> str:
    if character in _LATEX_SOURCES:
        return _LATEX_SOURCES[character]
    if character.isascii() and character.isprintable():
        return rf"\texttt{{\char{ord(character)}}}"
    decomposed = unicodedata.normalize("NFD", character)
    if decomposed[0].isascii() and (accent := _LATEX_ACCENTS.get(decomposed[1:])):
        return rf"\{accent}{{{decomposed[0]}}}"
    return f"U+{ord(character):04X}"

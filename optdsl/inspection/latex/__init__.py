"""Renders syntax trees as algorithms in the LaTeX subset common to pdflatex, MathJax and KaTeX."""

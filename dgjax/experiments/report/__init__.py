"""From runs to statistics, then tables, then text, LaTeX or HTML."""

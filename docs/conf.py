"""Builds the manual as a site. From the repository's root: sphinx-build -W -c docs . build/site"""

import inspect
from pathlib import Path

import lazyclip

release = lazyclip.__version__
project = "lazyclip"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 4
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_class_signature = "separated"  # Or a buffer would show its metaclass's arguments.
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
# The drop-in's base class is LeRobot's, which the site does not need.
autodoc_mock_imports = ["lazyclip._lerobot.drop_in.lerobot_private"]


def skip_borrowed(app, what, name, member, skip, options):
    """tensordict copies its own methods onto `VideoClipRef`."""
    function = getattr(member, "__func__", getattr(member, "fget", member))
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    borrowed = (
        code is not None and Path(lazyclip.__file__).parent not in Path(code.co_filename).parents
    )
    return True if borrowed else None


def setup(app):
    app.connect("autodoc-skip-member", skip_borrowed)

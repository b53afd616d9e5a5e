"""Spares PyTorch's exporters work that they repeat in every export, without changing what they write."""

import functools
import sys

_changed = set()


def speed_up():
    """Change the modules that are loaded by now. Call this before each test."""
    for name, change in _CHANGES.items():
        if name in sys.modules and name not in _changed:
            _changed.add(name)
            change(sys.modules[name])


def _list_translations_once(module):
    """Listing onnxscript's translations parses the source of each, which takes most of a second."""
    module.get_torchlib_ops = functools.cache(module.get_torchlib_ops)


def _compare_operators_first(module):
    """For a pattern with several outputs, the matcher walks the whole graph before it looks at the node."""
    match = module.SimplePatternMatcher.match

    def matched(self, model, graph, node, **options):
        wanted = self.pattern.output_nodes[0].op_identifier()
        if wanted is not None and wanted[1] != node.op_type:
            return module._basics.MatchResult().fail("The operator differs.")
        return match(self, model, graph, node, **options)

    module.SimplePatternMatcher.match = matched


def _load_composite_operators_once(module):
    """Each decomposition would look all of them up once for every namespace of ``torch.ops``."""
    if load := getattr(module, "_materialize_cpp_cia_ops", None):
        for_namespaces = functools.cache(lambda count: load())
        module._materialize_cpp_cia_ops = lambda: for_namespaces(len(module.torch.ops._dir))


_CHANGES = {
    "onnxscript._framework_apis.torch_2_11": _list_translations_once,
    "onnxscript.rewriter._matcher": _compare_operators_first,
    "torch._export.utils": _load_composite_operators_once,
}

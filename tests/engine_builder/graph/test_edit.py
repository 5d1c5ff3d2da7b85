"""An editor never gives a name twice, whoever used it first."""

import numpy as np

from serrate.engine_builder.graph.edit import Editor, tidy
from serrate.engine_builder.graph.ir import gs


def graph_with_a_dead_node():
    x, y, dead = (gs.Variable(name, np.float32, [2]) for name in ("x", "y", "value_0"))
    nodes = [gs.Node("Neg", "dead", {}, [x], [dead]), gs.Node("Abs", "live", {}, [x], [y])]
    return gs.Graph(nodes, [x], [y])


def test_a_name_that_has_left_the_graph_is_not_given_again():
    tidy(graph := graph_with_a_dead_node())
    assert "value_0" not in graph.tensors()
    assert Editor(graph).fresh("value") != "value_0"


def test_two_editors_of_one_graph_give_different_names():
    graph = graph_with_a_dead_node()
    first, second = Editor(graph), Editor(graph)
    assert first.fresh("value") != second.fresh("value")

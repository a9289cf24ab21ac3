"""Shardy's annotations on a finished module. The bindings lack its dialect, so they are in generic form."""

from __future__ import annotations

import math

from iree.compiler import ir as mlir

from exporter.targets.base import Entry
from exporter.targets.mlir import ModuleBuilder

from .whole_axes import keep_axes_whole


def annotate(builder: ModuleBuilder, entry: Entry) -> None:
    """A mesh's axes have plain names, which need no escaping."""
    assert entry.mesh
    body = builder.module.body
    main = next(each for each in body.operations if each.attributes["sym_name"].value == "main")
    axes = ", ".join(f'"{axis}"={size}' for axis, size in entry.mesh.items())
    mesh = {"sym_name": builder.string("mesh"), "mesh": builder.parse(f"#sdy.mesh<[{axes}]>")}
    mlir.Operation.create("sdy.mesh", attributes=mesh, ip=mlir.InsertionPoint.at_block_begin(body))
    builder.module.operation.attributes["mhlo.num_partitions"] = builder.integer(
        math.prod(entry.mesh.values()), "i32"
    )
    keep_axes_whole(builder)
    signature = main.attributes["function_type"].value
    for key, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
        ports = [{each.name: each.attr for each in port} for port in main.attributes[key]] if types else []
        for port, type in zip(ports, types, strict=True):
            splits = entry.shardings[port["exporter.name"].value] or [()] * type.rank
            listed = ", ".join("{" + ", ".join(f'"{axis}"' for axis in split) + "}" for split in splits)
            port["sdy.sharding"] = builder.parse(f"#sdy.sharding<@mesh, [{listed}]>")
        if ports:
            main.attributes[key] = builder.attribute(ports)

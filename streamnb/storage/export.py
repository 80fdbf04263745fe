"""A whole model as one file, with counts and parameters but no single order."""

import math
from pathlib import Path

from streamnb.atomic_file import write_atomically
from streamnb.features.lookups import LookupTable
from streamnb.scoring.blend import Blend
from streamnb.spec.model_spec import ModelSpec
from streamnb.state.clock import Clock
from streamnb.state.count_table import CountTable
from streamnb.state.model import Model, ReadView
from streamnb.state.orders.component import OrderCounts
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.shard import Shard
from streamnb.storage import conversion
from streamnb.storage.backends import write_private_file
from streamnb.storage.objects import Export


def write_export(
    path: Path, spec: ModelSpec, model: Model, blend: Blend, lookups: dict[str, LookupTable]
) -> None:
    with model.read() as view:
        shards = [_copy_for_export(view, shard) for shard in view.shards.values()]
    export = Export(spec, [shard.serialize() for shard in shards], lookups, blend)
    with write_atomically(path) as temporary_path:
        write_private_file(temporary_path, conversion.encode_export(export))


def _copy_for_export(view: ReadView, shard: Shard) -> Shard:
    """Count the pending orders as a query would, then keep only the exportable components."""
    shard = shard.copy()
    if len(pending_orders := shard.get_component(PendingOrders).orders):
        # A pending order does not move the clock in a query either.
        orders = view.assign_provisional_times(pending_orders)
        shard.get_component(CountTable).update(orders, ())
        shard.get_component(OrderCounts).update(orders, ())
        if (clock := shard.get_component(Clock)).now == -math.inf:
            clock.floor = clock.latest = view.now
    shard.get_component(OrderCounts).close_basket()
    shard.reset_unexportable_components()
    return shard


def read_export(path: Path) -> tuple[Export, Model]:
    export = conversion.decode_export(path.read_bytes(), str(path))
    model = Model(export.spec.model, aliases=export.spec.parser_config.aliases)
    for serialized in export.shards:
        shard = Shard.deserialize(serialized, model.schema, export.spec.erasures)
        shard.is_closed = True
        model.put_shard(shard)
    return export, model

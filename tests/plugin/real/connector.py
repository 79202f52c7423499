"""A KV connector that loads part of a prompt over several steps, as one that offloads does."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


@dataclass
class Loads(KVConnectorMetadata):
    loads: list


class Offloading(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config=None):
        super().__init__(vllm_config, role, kv_cache_config)
        self.offloaded, self._loads = {}, []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        tokens = max(0, self.offloaded[request.request_id] - num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            name = request.request_id
            self._loads.append((name, blocks.get_block_ids()[0], self.offloaded[name]))

    def build_connector_meta(self, scheduler_output):
        loads, self._loads = self._loads, []
        return Loads(loads)

    # The rest is the worker's side, which `Runner` plays.
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None

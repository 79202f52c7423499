from workers.engines.vllm.client import Client


class Target(Client):
    @property
    def session(self) -> Client:
        return self

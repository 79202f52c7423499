"""Any other OpenAI-compatible server, or a proxy that hides which engine it has."""

from app.backends.engines.engine import Engine

OTHER = Engine(
    name="other",
    title="An OpenAI-compatible server",
    lists=lambda _: True,
    metrics_advice="State how many requests it may have, as `open_requests` in the contract's "
    "`backends`. If it is a proxy, name the engines behind it instead.",
    advice=(
        "Its requests get their priority in a header, which vLLM ignores for embeddings and "
        "scores. If this is vLLM, declare `engine: vllm` in the contract.",
    ),
    may_be_vllm=True,
)

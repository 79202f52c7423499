"""All that touches vLLM. Its scheduler is no public interface, so `loading.py` names the range."""

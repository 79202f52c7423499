"""All that touches vLLM. Its scheduler is no public interface, so `needs.py` lists what is used."""

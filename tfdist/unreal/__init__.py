"""UNREAL (Jaderberg et al., arXiv 1611.05397): A3C with an LSTM, pixel control, value replay and reward prediction."""

from .analysis.result import Analysis as Analysis

from .analysis.file import load_analysis as load_analysis

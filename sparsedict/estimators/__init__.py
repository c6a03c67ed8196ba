"""The scikit-learn estimators. No other subpackage imports scikit-learn."""

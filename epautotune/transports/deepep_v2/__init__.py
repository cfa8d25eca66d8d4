"""DeepEP 2.x: `ElasticBuffer` (2.1) or `EPBuffer` (2.5)."""

apiVersion: v2
name: trainmeter
description: Measures how fast training jobs really run, and what their GPUs do meanwhile
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"

apiVersion: v2
name: slackwater
description: Batch jobs in the spare capacity of vLLM servers that also serve chat
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"

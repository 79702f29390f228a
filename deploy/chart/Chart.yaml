apiVersion: v2
name: flowrig
description: Pools of flowrig workers behind routers
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"

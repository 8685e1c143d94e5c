# Two pods of 8 GPUs. docs/guides/deploy.md says what to create first.
apiVersion: batch/v1
kind: Job
metadata:
  name: rubrium
spec:
  # Keep these two and --nnodes equal.
  completions: 2
  parallelism: 2
  completionMode: Indexed
  # When one pod fails, all do. Each starts again from the last checkpoint.
  backoffLimit: 12
  # A new pod waits for the old one, which may still be writing a checkpoint.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels: { app: rubrium }
    spec:
      subdomain: rubrium
      restartPolicy: Never
      terminationGracePeriodSeconds: 900
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: trainer
          image: registry.example.com/rubrium:0.1.0
          command:
            - launch.sh
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=rubrium-0.rubrium
            - --master-port=29500
            - rubrium
            - run
            - scenario.toml
            - --out=runs/first
            - --resume
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
          envFrom:
            - secretRef: { name: rubrium-keys, optional: true }
          resources:
            requests: { cpu: "32", memory: 256Gi }
            limits: { nvidia.com/gpu: "8" }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: work, persistentVolumeClaim: { claimName: rubrium-work } }
        - { name: shared-memory, emptyDir: { medium: Memory } }
---
# Gives each pod its name, such as rubrium-0.rubrium.
apiVersion: v1
kind: Service
metadata:
  name: rubrium
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: rubrium }
---
# The ranks don't authenticate each other, so nothing else may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rubrium
spec:
  podSelector:
    matchLabels: { app: rubrium }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: rubrium }

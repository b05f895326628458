# Trains on as many of four pods as are running, under torchrun's elastic agent. It needs
# Kubernetes 1.33 and no operator. Set the image, the claim and `args`; see docs/elastic.md.
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives the first pod the name train-0.train
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
# torchrun's own store admits anyone who can reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      batch.kubernetes.io/job-name: train
  ingress:
    - from:
        - podSelector:
            matchLabels:
              batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore  # a pod that is preempted or drained has not failed
        onPodConditions:
          - type: DisruptionTarget
  successPolicy:
    rules:
      - succeededIndexes: "0"  # the run may end while other pods wait for a node
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: example.com/your-image  # with kerasperf, and PyTorch for torchrun
          command:
            - sh
            - -c
            - >-
              exec torchrun --no-python --nnodes="$PODS" --nproc-per-node="$WORKERS_A_POD"
              --max-restarts=20 --local-addr="$POD_IP"
              --rdzv-backend=c10d --rdzv-id=train --rdzv-endpoint="$FIRST_POD"
              --rdzv-conf="is_host=$((JOB_COMPLETION_INDEX == 0)),$RENDEZVOUS" "$@"
            - sh
          args:
            - kerasperf
            - train
            - --flagfile=/mnt/runs/train.flags
            - --results_dir=/mnt/runs/run
          env:
            - name: PODS
              value: "1:4"
            - name: WORKERS_A_POD
              value: "4"
            - name: KERASPERF_VIRTUAL_WORKERS  # the most pods times the workers of each
              value: "16"
            - name: KERASPERF_TIMEOUT  # the seconds until a silent pod is given up
              value: "180"
            - name: FIRST_POD
              value: train-0.train
            - name: RENDEZVOUS
              value: last_call_timeout=30,join_timeout=3600,read_timeout=600
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE  # or a pod that comes later cannot join
              value: "1"
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: KERASPERF_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
          resources:
            limits:
              cpu: "32"
              nvidia.com/gpu: 4
          volumeMounts:
            - name: shared
              mountPath: /mnt/runs
            - name: shm  # for NCCL
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: shared  # ReadWriteMany, since any pod may have rank 0
        - name: shm
          emptyDir:
            medium: Memory

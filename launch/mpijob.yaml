# For Kubeflow's MPI Operator. Set the image and the volume claim, then: kubectl apply -f mpijob.yaml
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvd-rasa
spec:
  slotsPerWorker: 4 # Ranks in a pod: one for each core, or for each GPU.
  mpiImplementation: OpenMPI
  sshAuthMountPath: /home/trainer/.ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 6 # The command is run again after a failure, and resumes from its snapshot.
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: launcher
              # The workers get the launcher's paths, so all share one image. For GPUs: hvd-rasa:rasa-cuda
              image: &image hvd-rasa:rasa
              command: [/opt/hvd-rasa/source/launch/mpirun]
              args: [--interface, eth0, /etc/mpi/hostfile, rasa, train]
              workingDir: /project
              env: # Settings go here, and reach every rank.
                - name: HVD_RASA_REPORT
                  value: report.json
    Worker:
      replicas: 2
      restartPolicy: OnFailure # The operator itself makes a worker again only if it is missing.
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: worker
              image: *image
              command: [/opt/hvd-rasa/source/launch/image/sshd]
              readinessProbe:
                tcpSocket:
                  port: 2222
              resources:
                limits:
                  cpu: 4
                  memory: 8Gi
                  # nvidia.com/gpu: 4 # With the CUDA image above.
              volumeMounts:
                - name: project # The model and the snapshots must outlive the pod.
                  mountPath: /project
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            - name: project
              persistentVolumeClaim:
                claimName: hvd-rasa-project # ReadWriteMany, if the pods are on several nodes.
            - name: shared-memory
              emptyDir:
                medium: Memory
